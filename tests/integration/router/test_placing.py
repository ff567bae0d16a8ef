"""Placement on a real Redis. The workers only state their size and their counts."""

import time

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


async def place(fleet, connection, match):
    body, scheduler = {"messages": [{"role": "user", "content": "Hi"}]}, Scheduler(fleet, Conversations(connection))
    turn = Turn.read("turn", CHAT_PATH, {}, body, TeamEntry("a"), fleet.deployments[0])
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
