"""The socket that all requests share, on real Redis: each call gets its own answer or an error, and none hangs."""

import asyncio
import random

import pytest
import redis

from cairn_store import connection as connection_module
from cairn_store.connection import Connection, StoreUnavailable
from tests.rigs.services import redis_server

ECHO = "return ARGV[1]"


@pytest.fixture(scope="module")
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture
def admin(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def connection(redis_url, monkeypatch):
    monkeypatch.setattr(connection_module, "_REST_S", 0)
    connection = Connection(redis_url)
    yield connection
    await connection.close()


@pytest.mark.parametrize("seed", range(3))
async def test_no_call_gets_anothers_answer_whatever_happens_between_them(connection, admin, seed):
    chance, calls = random.Random(seed), {}
    faults = (admin.script_flush, lambda: admin.client_kill_filter(_type="normal"))
    for number in range(600):
        word = f"{number} " + "é" * chance.choice((0, 0, 0, 50_000))
        calls[word] = asyncio.create_task(connection.run(ECHO, word))
        await asyncio.sleep(chance.choice((0, 0, 0, 0.001)))
        if chance.random() < 0.1:
            calls[word].cancel()
        elif chance.random() < 0.1 and connection.is_up:
            connection.post(ECHO, "unheard")
        elif chance.random() < 0.01:
            chance.choice(faults)()
    await asyncio.wait(calls.values(), timeout=30)
    ended = {word: call.exception() or call.result() for word, call in calls.items() if not call.cancelled()}
    answered = {word: answer for word, answer in ended.items() if not isinstance(answer, StoreUnavailable)}
    assert list(answered) == list(answered.values())
    assert 0 < len(answered) < len(ended)


async def test_a_command_that_cannot_be_written_shifts_no_answer(connection):
    with pytest.raises(TypeError):
        connection.post(ECHO, {"total_tokens": "as an odd engine might give it"})
    assert await asyncio.gather(*(connection.run(ECHO, word) for word in "abc"), return_exceptions=True) == list("abc")


async def test_what_was_posted_has_run_before_a_later_call(connection):
    for number in range(100):
        connection.post("redis.call('RPUSH', 'order', ARGV[1])", number)
    assert await connection.run("return redis.call('LRANGE', 'order', 0, -1)") == list(map(str, range(100)))


async def test_a_redis_that_stops_answering_fails_the_call_and_its_late_answer_goes_to_no_one(connection, admin):
    assert await connection.run(ECHO, "a") == "a"
    admin.client_pause(60_000, all=False)
    try:
        with pytest.raises(StoreUnavailable, match="has not answered"):
            await connection.run(ECHO, "late")
    finally:
        admin.client_unpause()
    assert not connection.is_up
    assert (await connection.run(ECHO, "b"), connection.is_up) == ("b", True)


async def test_it_uses_the_urls_database_and_password(redis_url):
    address = redis_url.partition("@")[2].partition("/")[0]
    other, wrong = Connection(f"{redis_url.partition('@')[0]}@{address}/3"), Connection(f"redis://:wrong@{address}")
    await other.run("redis.call('SET', 'where', 3)")
    assert await other.redis.get("where") == "3"
    with pytest.raises(StoreUnavailable, match="WRONGPASS"):
        await wrong.run(ECHO, "a")
    await asyncio.gather(other.close(), wrong.close())
