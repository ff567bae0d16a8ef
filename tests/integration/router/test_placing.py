"""Placement on a real Redis. The workers only state their size and their counts."""

import asyncio
import time
from contextlib import nullcontext
from functools import partial

import pytest
from msgspec.structs import replace

from cairn_bench.trace.cluster import Cluster
from cairn_bench.trace.router import SimulatedFleet
from cairn_engines.wire import CHAT_PATH
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.catalog import TeamEntry
from cairn_store.conversations import Conversation, Conversations


def fleet_of(workers, connection):
    return SimulatedFleet(Cluster(workers=workers, prefill_tokens_per_s=1, cache_tokens=10_000), connection, time.time)


def turn_for(fleet):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    return Turn.read("turn", CHAT_PATH, {}, body, TeamEntry("a"), fleet.deployments[0])


async def place(fleet, connection, match):
    turn, scheduler = turn_for(fleet), Scheduler(fleet, Conversations(connection))
    return await scheduler.route(turn, match, await scheduler.able_workers(turn, match))


@pytest.mark.parametrize(("written_since", "affinity"), [(15_999, "same"), (16_000, "evicted")])
async def test_a_turn_does_not_queue_for_a_cache_that_has_been_written_over(connection, written_since, affinity):
    fleet = fleet_of(2, connection)
    last = fleet.workers[0]
    last.status = replace(last.status, written_tokens=500 + written_since)
    previous = Conversation("c", last.name, "tip", tokens=6000, written_tokens=500)
    with last.load.track(5000):
        route = await place(fleet, connection, Match(Relation.NEXT, "c", previous, 6100, 6000))
    assert (route.affinity, route.expected_tokens) == (affinity, 100 if affinity == "same" else 6100)


async def test_a_new_conversation_finds_the_one_idle_worker_in_a_large_pool(connection):
    await connection.redis.flushdb()
    fleet = fleet_of(100, connection)
    *busy, idle = fleet.workers
    for worker in busy:
        worker.load.track(5000)
    assert (await place(fleet, connection, Match(Relation.NEW, "c", None, 100))).worker is idle


@pytest.mark.parametrize(
    ("relation", "shared_messages", "is_home"),
    [(Relation.NEXT, 0, True), (Relation.NEW, 1, True), (Relation.NEW, 0, False), (Relation.SIDE_REQUEST, 0, False)],
)
async def test_a_system_prompt_or_a_session_alone_makes_no_home(connection, relation, shared_messages, is_home):
    fleet = fleet_of(1, connection)
    match = Match(relation, "c", Conversation("c", fleet.workers[0].name, "tip"), 900, 201, shared_messages)
    assert bool(Scheduler(fleet, Conversations(connection)).home(turn_for(fleet), match)) == is_home


@pytest.mark.parametrize(("opening", "moves"), [(1, False), (3, True)], ids=["branch", "examples"])
async def test_tasks_that_share_a_few_examples_are_spread_and_branches_are_not(connection, opening, moves):
    await connection.redis.flushdb()
    fleet = fleet_of(2, connection)
    first = Conversation("first", fleet.workers[0].name, "tip")
    tasks = [Match(Relation.BRANCH, name, first, 900, 100, 2, opening=opening) for name in "abcd"]
    workers = [(await place(fleet, connection, task)).worker for task in tasks]
    assert workers.count(fleet.workers[1]) == (2 if moves else 0)


@pytest.mark.parametrize(("shared", "tokens", "workers"), [(5000, 20_000, 2), (1000, 1000, 2), (5000, 6000, 1)])
async def test_a_question_on_a_long_cached_document_looks_for_room_there_first(connection, shared, tokens, workers):
    fleet = fleet_of(2, connection)
    match = Match(Relation.NEW, "c", Conversation("first", fleet.workers[0].name, "tip"), tokens, shared, 1)
    scheduler = Scheduler(fleet, Conversations(connection))
    assert scheduler.worth_moving_to(turn_for(fleet), match, fleet.workers) == fleet.workers[:workers]


async def test_such_a_question_stays_though_another_on_its_document_fills_the_cache(connection):
    await connection.redis.flushdb()
    fleet = fleet_of(2, connection)
    home = fleet.workers[0]
    home.status = replace(home.status, free_tokens=4000)
    match = Match(Relation.NEW, "c", Conversation("first", home.name, "tip"), 6020, 6000, 1)
    assert (await place(fleet, connection, match)).worker is home


async def test_and_waits_there_for_a_slot(connection):
    fleet = fleet_of(2, connection)
    home, scheduler = fleet.workers[0], Scheduler(fleet, Conversations(connection))
    match = Match(Relation.NEW, "c", Conversation("first", home.name, "tip"), 60_020, 60_000, 1)
    queue = partial(scheduler.queue, turn_for(fleet), match, fleet.workers, (), nullcontext)
    home.concurrency.limit = 1
    assert (await queue()).worker is home
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.1):
            await queue()
