"""Teams in a real Redis that is too small for what they write."""

import asyncio
import random
from contextlib import AsyncExitStack
from unittest.mock import patch

import pytest

from cairn_prompt.chain import chat_chain
from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.restoration import StoredReply
from cairn_prompt.scope import CacheScope
from cairn_prompt.splices import Sampled
from cairn_store.catalog import Limits, TeamEntry
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation, Conversations, TurnStart, WorkerOption
from cairn_store.histories import MAX_RESPONSES, Histories, HistoryTooLong
from cairn_store.holds import Hold, Holds
from cairn_store.quotas import Quotas
from cairn_store.replies import Replies, ReplyQuery
from cairn_store.requests import RequestRecord, count_refusals, list_requests, save_request
from cairn_store.token_records import TokenRecord, TokenRecords
from tests.rigs.services import redis_server


@pytest.fixture
def redis_url():
    """One for each test: the buffers that another has grown would count against so small a limit."""
    with redis_server() as url:
        yield url


@pytest.fixture
async def connection(connection):
    await connection.redis.config_set("maxmemory", "3mb")
    return connection


def exchange(team, number, size=10):
    reply = {"role": "assistant", "content": "Yes", "reasoning": "a" * size}
    return chat_chain(CacheScope(team, "m"), {"messages": [{"role": "user", "content": str(number)}]}).after(
        reply
    ), StoredReply.of(reply)


async def write_turn(connection, team, number, size, ttl_s=3600):
    name = f"{team}-{number}"
    await Replies(connection).save(team, *exchange(team, number, size), ttl_s)
    await Conversations(connection).save(team, Conversation(name, "w", "tip"), [name], ttl_s)
    await TokenRecords(connection).save(name, TokenRecord(), ttl_s)
    await save_request(connection, RequestRecord(name, number, team, "m", 200), ttl_s)


async def has_reply(connection, team, number):
    return await Replies(connection).find(team, exchange(team, number)[0], [ReplyQuery(1, True)], 3600) != [None]


async def in_debt(connection):
    team = TeamEntry("loud", limits=Limits(output_tokens_per_minute=1))
    quotas = Quotas(connection)
    if refusal := await quotas.begin(team, "first"):
        return refusal
    return await quotas.end(team, "first", 0, 1000)


async def test_a_flood_pushes_out_only_its_own_teams_oldest_records(connection):
    for number in range(20):
        await write_turn(connection, "quiet", number, 2000)
    for number in range(400):
        await write_turn(connection, "loud", number, 20_000)
    assert [await has_reply(connection, "quiet", number) for number in range(20)] == [True] * 20
    assert all([await Conversations(connection).find([f"quiet-{number}"]) for number in range(20)])
    assert len(await list_requests(connection, ["quiet"], 0, 100)) == 20
    assert [await has_reply(connection, "loud", number) for number in (0, 399)] == [False, True]
    assert (await connection.redis.info("stats"))["evicted_keys"] == 0


async def test_a_flood_of_histories_pushes_out_no_reply_and_no_other_teams_history(connection):
    quiet, loud = Histories(connection, "quiet", ""), Histories(connection, "loud", "")
    await write_turn(connection, "loud", 0, 2000)
    await quiet.save("first", "", b"[1]")
    await quiet.save("second", "first", b"[2]")
    for number in range(200):
        await loud.save(str(number), "", b"a" * 10_000)
    assert (await quiet.find("second"), await has_reply(connection, "loud", 0)) == (["[1]", "[2]"], True)
    assert [len(await loud.find(name)) for name in ("0", "199")] == [0, 1]


async def test_large_records_on_top_of_many_small_ones_never_overfill_their_pool(connection):
    await connection.redis.config_set("maxmemory", "20mb")
    histories = Histories(connection, "loud", "")
    for number in range(2000):
        await histories.save(f"small-{number}", "", b"[]")
    for number in range(3):
        await histories.save(f"large-{number}", "", b"a" * 500_000)
        assert int(await connection.redis.hget("cairn:v1:share:totals", "histories")) <= 0.06 * 18 * 2**20


async def test_refusals_push_out_nothing_but_refusals(connection):
    await write_turn(connection, "loud", 0, 2000)
    for number in range(2000):
        await save_request(connection, RequestRecord(f"req_{number}", 1, "loud", "m", 429, limit="queue"), 3600)
    assert await has_reply(connection, "loud", 0)
    assert len(await list_requests(connection, ["loud"], 0, 100)) == 1
    assert 0 < len(await connection.redis.keys("cairn:v1:request:req_*")) < 100
    assert await count_refusals(connection, ["loud", "quiet"], 0) == {("loud", "queue"): 2000}
    await save_request(connection, RequestRecord("req_later", 4000, "loud", "m", 429, limit="queue"), 3600)
    assert await count_refusals(connection, ["loud"], 0) == {("loud", "queue"): 1}


async def test_a_team_that_comes_late_gets_an_equal_share_and_what_is_in_use_stays(connection):
    for number in range(100):
        await write_turn(connection, "early", number, 10_000)
        assert await has_reply(connection, "early", 0)
    for number in range(100):
        await write_turn(connection, "late", number, 10_000)
    held = [sum([await has_reply(connection, team, number) for number in range(100)]) for team in ("early", "late")]
    assert (abs(held[0] - held[1]) <= 1, 10 < held[0] < 50) == (True, True)


async def test_a_debt_outlasts_redis_own_eviction(connection):
    assert not await in_debt(connection)
    for number in range(300):
        await connection.redis.set(f"another program's {number}", "a" * 50_000, ex=10**6)
    assert (await connection.redis.info("stats"))["evicted_keys"] > 100
    assert await in_debt(connection)


async def test_a_reply_is_kept_over_a_weekend_whatever_the_checkpoints_ttl(connection):
    await write_turn(connection, "a", 0, 10, ttl_s=60)
    [key] = await connection.redis.keys("cairn:v1:reply:*")
    assert await connection.redis.ttl(key) > 64 * 3600


async def test_the_counts_add_up_and_keys_that_expired_stop_counting(connection):
    chance, redis = random.Random(0), connection.redis
    for _ in range(300):
        await write_turn(connection, chance.choice("abc"), chance.randrange(60), chance.choice((10, 5000, 50_000)))
    for pool, total in (await redis.hgetall("cairn:v1:share:totals")).items():
        held = dict(await redis.zrange(f"cairn:v1:share:{pool}", 0, -1, withscores=True))
        sizes = {team: sum(map(int, await redis.hvals(f"cairn:v1:share:{pool}:{team}:bytes"))) for team in held}
        assert (sizes, sum(held.values())) == (held, int(total))

    await redis.delete(*await redis.keys("cairn:v1:reply:*"), "cairn:v1:share:replies:capacity")
    await write_turn(connection, "d", 0, 10)
    assert await redis.zrange("cairn:v1:share:replies", 0, -1) == ["d"]


async def test_a_record_counts_in_full_while_its_next_turn_runs(connection):
    conversations, seen = Conversations(connection), Fingerprint("", ("12345678",) * 5000, (), (), {})
    await conversations.save("a", Conversation("c", "w", "tip", seen=seen), [], 60)
    await conversations.end_ahead(Conversation("c", "w", "tip"), seen, 1, 1)
    await conversations.begin(
        TurnStart(id="c", team="a", request="r", options=[WorkerOption("w", 0, 0)], live_s=9, ttl_s=9)
    )
    counted = await connection.redis.zscore("cairn:v1:share:conversations", "a")
    assert counted == pytest.approx(await connection.redis.memory_usage("cairn:v1:conversation:c", samples=0), abs=500)


async def test_only_a_large_record_waits_for_its_teams_other_large_reads(connection):
    await connection.redis.config_set("maxmemory", "100mb")
    conversations, trails = Conversations(connection), TokenRecords(connection)
    for name, count in {"small": 1, "large": 10_000}.items():
        seen = Fingerprint("", ("12345678",) * count, (), (), {})
        await conversations.save("a", Conversation(name, "w", "tip", seen=seen), [name], 60)
        await trails.save(name, TokenRecord(sampled=Sampled.of([1], [100_000] * 2 * count)), 60)
    async with AsyncExitStack() as others:
        while not connection.large_reads["a"].locked():
            await others.enter_async_context(connection.large_reads["a"])
        large = asyncio.gather(conversations.find(["large"]), trails.read("large"))
        assert await conversations.find(["small"])
        assert (await trails.read("small")).record.sampled
        assert not (await asyncio.wait([large], timeout=0.1))[0]
    (_, found), known = await large
    assert (found.seen, bool(known.record.sampled)) == (seen, True)


async def test_many_holds_are_read_in_turn_with_a_teams_other_large_reads(connection):
    holds = Holds(connection)
    for number in range(1000):
        await holds.exchange(0, put=("crowded", Hold(1, str(number), "a", 1)))
    async with AsyncExitStack() as others:
        while not connection.large_reads["a"].locked():
            await others.enter_async_context(connection.large_reads["a"])
        large = asyncio.create_task(holds.exchange(0, ["crowded"], put=("crowded", Hold(1, "new", "a", 1)), team="a"))
        assert not (await asyncio.wait([large], timeout=0.1))[0]
        assert await holds.exchange(0, ["empty"], team="a") == [[]]
        assert len((await holds.exchange(0, ["crowded"], team="b"))[0]) == 1000
    assert len((await large)[0]) == 1000
    assert len((await holds.exchange(0, ["crowded"]))[0]) == 1001


async def test_a_huge_record_is_refused_and_pushes_out_nothing(connection):
    await write_turn(connection, "quiet", 0, 1000)
    with pytest.raises(StoreUnavailable, match="is not stored"):
        await write_turn(connection, "loud", 0, 40 * 2**20)
    assert (await has_reply(connection, "quiet", 0), connection.is_up) == (True, True)


async def test_a_history_that_names_one_reply_many_times_gets_a_bounded_amount_and_the_newest(connection):
    await connection.redis.config_set("maxmemory", "100mb")
    chain, stored = exchange("loud", 0, 2**20)
    await Replies(connection).save("loud", chain, stored, 60)
    found = await Replies(connection).find("loud", chain, [ReplyQuery(1, True)] * 1000, 60)
    assert found == [None] * 992 + [stored] * 8


async def test_a_long_history_is_looked_up_in_parts_between_which_others_are_served(connection):
    chain, stored = exchange("loud", 0)
    await Replies(connection).save("loud", chain, stored, 60)
    wanted = [ReplyQuery(0, True), *[ReplyQuery(1, True)] * 1200]
    with patch.object(connection, "run", wraps=connection.run) as run:
        assert await Replies(connection).find("loud", chain, wanted, 60) == [None] + [stored] * 1200
    assert run.await_count == 3


async def test_a_history_of_too_many_responses_is_refused(connection):
    await connection.redis.config_set("maxmemory", "100mb")
    histories = Histories(connection, "a", "")
    for number in range(1, MAX_RESPONSES + 2):
        await histories.save(str(number), str(number - 1 or ""), b"[]")
    assert len(await histories.find(str(MAX_RESPONSES))) == MAX_RESPONSES
    with pytest.raises(HistoryTooLong):
        await histories.find(str(MAX_RESPONSES + 1))
