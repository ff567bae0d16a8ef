"""Usage in a real Redis: its bounds, and that it is counted once whatever Redis does."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta

import click
import pytest
import redis
from msgspec.structs import replace

from cairn_cli.usage_files import UsageFiles
from cairn_router.telemetry.usage_ledger import UsageLedger
from cairn_store.catalog import Limits, TeamEntry
from cairn_store.connection import Connection
from cairn_store.quotas import Quotas
from cairn_store.requests import RequestRecord
from cairn_store.usage import (
    KEPT_DAYS,
    MAX_TOTALS_BYTES,
    MAX_USER_ROWS,
    OTHER_MODELS,
    OTHER_USERS,
    USERS_KEPT_DAYS,
    Usage,
    add_usage,
    read_usage,
    today,
)
from tests.rigs.services import eventually
from tests.rigs.stack import Stack

RECORD = RequestRecord("req", 0, "a", "m", 200)


@pytest.fixture(autouse=True)
def admin(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        client.flushall()
        yield client
        client.config_set("maxmemory", "1gb")


@pytest.fixture
async def own_redis(tmp_path):
    """A Redis to stop, and a connection to it."""
    stack = Stack(tmp_path)
    connection = Connection(stack.redis_url)
    try:
        eventually(stack.redis.listens)
        yield stack.redis, connection
    finally:
        await connection.close()
        stack.redis.kill()


def used(team="a", user="", days_ago=0, times=1):
    return Usage(today() - timedelta(days_ago), team, "k", "m", user, times, 10 * times, 20 * times, 30 * times)


async def add(connection, *rows, writer="w"):
    await add_usage(connection, [row.entry(writer, number) for number, row in enumerate(rows)])


async def stored(connection, team=None):
    return {row async for row in read_usage(connection, today() - timedelta(1000), team=team)}


async def test_a_flood_of_users_is_bounded_keeps_the_totals_and_costs_no_other_team(connection, admin):
    await add(connection, *(used("a", f"{number:064}") for number in range(3 * MAX_USER_ROWS)), used("a"))
    await add(connection, used("ab", "ann"), used("ab", OTHER_USERS), used("a", f"{0:064}"), writer="later")
    rows = await stored(connection, "a")
    assert len(rows) == MAX_USER_ROWS + 2
    assert {used("a", OTHER_USERS, times=2 * MAX_USER_ROWS), used("a"), used("a", f"{0:064}", times=2)} < rows
    assert await stored(connection, "ab") == {used("ab", "ann"), used("ab", OTHER_USERS)}
    assert admin.memory_usage(f"cairn:v1:usage-users:a:{today()}", samples=0) * USERS_KEPT_DAYS < 5 * 2**20


async def test_a_flood_of_models_names_is_bounded_and_keeps_the_teams_sums(connection, admin):
    flood = [replace(used("a", "ann"), model=f"{number:0253}") for number in range(1000)]
    await add(connection, *flood, flood[0])
    rows = await stored(connection)
    assert admin.memory_usage(f"cairn:v1:usage:a:{today()}", samples=0) < 1.1 * MAX_TOTALS_BYTES
    assert replace(used("a", "ann", times=2), model=flood[0].model) in rows
    assert (OTHER_MODELS, OTHER_USERS) in {(row.model, row.user) for row in rows}
    assert sum(row.output_tokens for row in rows) == 1001 * used().output_tokens


async def test_months_of_users_push_out_only_their_own_teams_names(connection, admin):
    admin.config_set("maxmemory", "12mb")
    try:
        await add(connection, used("quiet", "ann", 30))
        flood = [used("loud", f"{number:064}", age) for age in range(20, -1, -1) for number in range(200)]
        await add(connection, *flood, writer="later")
    finally:
        admin.config_set("maxmemory", "1gb")
    assert sum(admin.memory_usage(key) for key in admin.scan_iter("*usage-users:*")) < 0.02 * 12 * 2**20
    assert await stored(connection, "quiet") == {used("quiet", "ann", 30)}
    assert sum(row.requests for row in await stored(connection, "loud")) == len(flood)


async def test_old_days_lose_their_users_and_then_go(connection):
    ages = (KEPT_DAYS, USERS_KEPT_DAYS, USERS_KEPT_DAYS - 1)
    await add(connection, *(used("gone", "ann", age) for age in ages), used())
    assert await stored(connection, "gone") == {used("gone", OTHER_USERS, ages[1]), used("gone", "ann", ages[2])}


async def test_it_outlives_eviction_and_waits_while_redis_is_full(connection, admin):
    ledger = UsageLedger(connection)
    await ledger.save(RECORD, 60, used(user="ann"))
    admin.config_set("maxmemory", 1)
    for _ in range(2):
        await ledger.save(RECORD, 60, used(user="ann"))
    admin.config_set("maxmemory", "1gb")
    assert (admin.exists("cairn:v1:request:req"), await stored(connection)) == (0, {used(user="ann")})
    await ledger.close()
    assert await stored(connection) == {used(user="ann", times=3)}


async def test_it_takes_no_call_of_its_own(connection, admin):
    ledger = UsageLedger(connection)
    await ledger.save(RECORD, 60, None)
    admin.config_resetstat()
    await ledger.save(RECORD, 60, used())
    await ledger.close()
    assert (admin.info("commandstats")["cmdstat_evalsha"]["calls"], await stored(connection)) == (1, {used()})


@pytest.mark.parametrize("patience_s", [None, 0.2], ids=["timed out", "cancelled"])
async def test_a_write_whose_answer_was_lost_counts_once(own_redis, patience_s):
    part, connection = own_redis
    ledger = UsageLedger(connection)
    await ledger.save(RECORD, 60, used())
    with part.frozen(), suppress(TimeoutError):
        async with asyncio.timeout(patience_s):
            await ledger.save(RECORD, 60, used())
    await asyncio.sleep(1.1)
    assert await stored(connection) == {used(times=2)}, "Redis ran it once it woke"
    await ledger.close()
    assert await stored(connection) == {used(times=2)}


async def test_what_is_held_is_bounded_and_is_logged_if_redis_never_returns(own_redis, caplog):
    part, connection = own_redis
    part.kill()
    ledger = UsageLedger(connection)
    for usage in (*(used("a", str(number)) for number in range(3 * MAX_USER_ROWS)), used("b", "ann")):
        await ledger.save(RECORD, 60, usage)
    await ledger.close()
    lost = [record.fields for record in caplog.records if record.levelno == logging.ERROR]
    assert (len(lost), sum(row["requests"] for row in lost)) == (MAX_USER_ROWS + 3, 3 * MAX_USER_ROWS + 1)
    assert [row["user"] for row in lost if row["team"] == "b"] == ["ann"]


async def test_a_budget_counts_this_months_computed_and_output_tokens_and_holds_without_redis(own_redis):
    part, connection = own_redis
    quotas, (team, raised) = Quotas(connection), (TeamEntry("a", limits=Limits(tokens_per_month=n)) for n in (50, 51))
    await add(connection, used(days_ago=31), used("b"))
    assert await quotas.begin(team, "first") is None
    await add(connection, used(), writer="another router")
    limit, wait_s = await quotas.begin(team, "second")
    assert (limit, 0 < wait_s <= 31 * 86_400) == ("tokensPerMonth", True)
    part.kill()
    assert await quotas.begin(raised, "third") is None
    await quotas.end(raised, "third", 0, 1)
    assert (await quotas.begin(raised, "fourth")).limit == "tokensPerMonth"


async def test_files_fill_an_emptied_redis_once_beside_what_came_meanwhile(connection, admin, tmp_path):
    files = UsageFiles(tmp_path, connection)
    await add(connection, used(user="ann"), used(days_ago=1))
    await files.sync()
    admin.flushall()
    await add(connection, used(user="ann"))
    for _ in range(2):
        await files.sync()
    assert await stored(connection) == {used(user="ann", times=2), used(days_ago=1)}

    admin.flushall()
    (tmp_path / f"{today()}.json").write_text("[{")
    with pytest.raises(click.ClickException, match=f"{today()}.json is not saved usage"):
        await files.sync()
