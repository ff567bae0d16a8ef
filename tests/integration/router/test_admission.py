"""Waiting for room, in several routers on one real Redis. The workers only state their size."""

import asyncio
import time
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from cairn_bench.trace.cluster import Cluster
from cairn_bench.trace.router import SimulatedFleet
from cairn_cli.processes import free_ports
from cairn_engines.wire import CHAT_PATH
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_router.protocol.errors import ApiError
from cairn_router.scheduling.admission import POLL_S, Admission
from cairn_router.scheduling.claim import RENEW_S
from cairn_router.scheduling.fair_queue import _REFRESH_S, MAX_WAITING
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.catalog import TeamEntry
from cairn_store.connection import Connection
from cairn_store.conversations import Conversation, Conversations
from cairn_store.holds import Holds


class Routers:
    """Their clock stands still unless a test moves it. Caches hold 10,000 tokens."""

    def __init__(self, connection, count=1, workers=1, cache_tokens=10_000):
        self.now, self.sent, self.running, self.tasks, self._routers = time.time(), {}, {}, {}, []
        self.holds, cluster = (
            Holds(connection),
            Cluster(workers=workers, prefill_tokens_per_s=1, cache_tokens=cache_tokens),
        )
        for _ in range(count):
            fleet = SimulatedFleet(cluster, connection, lambda: self.now)
            scheduler = Scheduler(fleet, Conversations(connection))
            self._routers.append((fleet, Admission(scheduler, self.holds, Gaps(), lambda: self.now)))

    def send(self, name, tokens, team="a", previous=None, max_wait_s=120, shared_tokens=0, **fields):
        fleet, admission = self._routers[len(self.tasks) % len(self._routers)]
        deployment = replace(fleet.deployments[0], max_wait_for_room_s=max_wait_s)
        body = {"messages": [{"role": "user", "content": name}]} | fields
        turn = replace(Turn.read(name, CHAT_PATH, {}, body, TeamEntry(team), deployment), time=self.now)
        relation = Relation.NEW if not previous else Relation.NEXT if previous.id == name else Relation.BRANCH
        match = Match(relation, name, previous, tokens, shared_tokens)
        self.sent[name] = turn, match

        async def run():
            async with admission.claim(turn, match, nullcontext) as claim:
                self.running[name] = claim
                try:
                    await asyncio.Event().wait()
                finally:
                    del self.running[name]

        self.tasks[name] = asyncio.create_task(run())

    async def place(self, name):
        claim, scheduler = self.running[name], self._routers[0][1]._scheduler
        route = await scheduler.route(*self.sent[name], claim.workers, settle=claim.settle)
        await claim.move(route.worker)
        return route.worker

    async def end(self, name):
        self.tasks[name].cancel()
        await asyncio.wait([self.tasks.pop(name)])

    async def reply(self, name, tokens):
        """With a tool call."""
        worker = self.running[name].workers[0].name
        conversation = Conversation(name, worker, "tip", tokens=tokens, ended_at=self.now, awaited="tool x")
        self.running[name].keep(conversation)
        await self.end(name)
        return conversation

    async def settled(self, running, waiting_tokens=0):
        def waiting():
            of_teams = (holds for _, admission in self._routers for holds in admission._waiting.values())
            return sum(hold.tokens for holds in of_teams for hold in holds.values())

        async with asyncio.timeout(30):
            while (len(self.running), waiting()) != (running, waiting_tokens):
                await asyncio.sleep(0.01)
        return set(self.running)

    async def held(self):
        holds = await self.holds.exchange(self.now, [worker.name for worker in self._routers[0][0].workers])
        return [len(of_worker) for of_worker in holds]


@pytest.fixture
async def start(connection):
    await connection.redis.flushdb()
    started = []

    def routers(on=connection, **options):
        started.append(Routers(on, **options))
        return started[-1]

    yield routers
    for one in started:
        for name in list(one.tasks):
            await one.end(name)


async def test_a_burst_through_three_routers_fills_each_worker_and_no_more(start):
    routers = start(count=3, workers=2)
    for number in range(12):
        routers.send(str(number), 2000)
    await routers.settled(8, 8000)
    assert await routers.held() == [4, 4]


@pytest.mark.parametrize(("tokens", "held"), [(7000, [1, 1]), (3000, [0, 2])])
async def test_placement_takes_no_room_that_another_turn_has_taken_since(start, connection, tokens, held):
    routers = start(workers=2)
    busy, idle = routers._routers[0][0].workers
    for count, name in enumerate("ab", 1):
        routers.send(name, tokens)
        await routers.settled(count)
    with busy.load.track(100_000):
        worker = await routers.place("a")
    assert (worker, await routers.held()) == (busy if held[0] else idle, held)
    assert await connection.redis.keys("cairn:v1:live:*") == [f"cairn:v1:live:{worker.name}"]


async def test_turns_start_in_order_and_one_that_is_left_holds_up_none(start):
    routers = start()
    for waiting, (name, tokens) in zip(
        (0, 7000, 14_000, 15_000), zip("abcd", (7000, 7000, 7000, 1000), strict=True), strict=True
    ):
        routers.send(name, tokens)
        await routers.settled(1, waiting)
    await routers.end("b")
    await routers.end("a")
    assert await routers.settled(2) == {"c", "d"}
    for name in "cd":
        await routers.end(name)
    assert await routers.held() == [0]


async def test_room_is_kept_while_a_tool_runs_and_lapses_if_the_agent_never_comes_back(start):
    routers = start(count=2)
    routers.send("agent", 6000)
    await routers.settled(1)
    routers.send("other", 6000)
    await routers.settled(1, 6000)
    routers.send("agent", 6200, previous=await routers.reply("agent", 6100))
    assert await routers.settled(1, 6000) == {"agent"}
    await routers.reply("agent", 6300)
    routers.now += 10
    assert await routers.settled(1) == {"other"}


async def test_a_paused_conversation_goes_on_wherever_there_is_room(start):
    routers = start(workers=2)
    routers.send("a", 4000)
    await routers.settled(1)
    [home] = [worker for worker, held in zip(routers.running["a"].workers, await routers.held(), strict=True) if held]
    previous = await routers.reply("a", 4000)
    routers.send("b", 7000)
    await routers.settled(1)
    await routers.running["b"].move(home)
    routers.send("a", 4100, previous=previous)
    await routers.settled(2)
    assert [worker is home for worker in routers.running["a"].workers] == [False]
    assert await routers.held() == [1, 1]


async def test_it_waits_for_room_at_home_as_long_as_computing_its_history_elsewhere_takes(start):
    routers = start(workers=2)
    home, other = routers._routers[0][0].workers
    compute_s = 4000 / other.load.prefill_tokens_per_s.value
    routers.send("a", 4000)
    await routers.settled(1)
    previous = await routers.reply("a", 4000)
    routers.send("b", 7000)
    await routers.settled(1)
    await routers.running["b"].move(home)
    routers.send("a", 4100, previous=previous, shared_tokens=4000)
    await routers.settled(1, 4100)
    routers.now += 0.95 * compute_s
    await asyncio.sleep(3 * POLL_S)
    assert await routers.settled(1, 4100) == {"b"}
    routers.now += 0.1 * compute_s
    await routers.settled(2)
    assert routers.running["a"].workers == [other]


async def test_it_passes_a_large_turn_to_a_half_empty_worker(start):
    routers = start(workers=3)
    for count, (name, tokens) in enumerate([("paused", 3000), ("1", 1500), ("2", 2000)], 1):
        routers.send(name, tokens)
        await routers.settled(count)
    previous, home = await routers.reply("paused", 3000), routers._routers[0][0].workers[0]
    routers.send("grown", 600)
    await routers.settled(3)
    await routers.running["grown"].move(home)
    await routers.running["grown"].resize(7000)
    routers.send("large", 7900)
    await routers.settled(3, 7900)
    routers.send("paused", 3000, previous=previous, shared_tokens=3000)
    assert "paused" in await routers.settled(4, 7900)
    assert await routers.held() == [1, 1, 2]


async def test_a_turn_that_joins_the_queue_holds_nothing_even_for_a_moment(start):
    routers = start()
    for waiting, name in zip((0, 7000), "ab", strict=True):
        routers.send(name, 7000)
        await routers.settled(1, waiting)
    with patch.object(routers.holds, "exchange", wraps=routers.holds.exchange) as exchange:
        routers.send("c", 3000)
        await routers.settled(1, 10_000)
    assert {put for (*_, put), _ in exchange.await_args_list} == {None}


@pytest.mark.parametrize(("tokens", "shared_tokens"), [(600, 500), (7100, 7000)], ids=["early", "late"])
async def test_a_branch_of_a_running_turn_leaves_it_its_room_and_holds_only_what_it_adds(start, tokens, shared_tokens):
    routers = start()
    routers.send("parent", 7000)
    await routers.settled(1)
    parent = Conversation("parent", routers.running["parent"].workers[0].name, "its request")
    routers.send("branch", tokens, previous=parent, shared_tokens=shared_tokens)
    await routers.settled(2)
    routers.send("fits", 900)
    await routers.settled(3)
    routers.send("does not", 600)
    await routers.settled(3, 600)


async def test_another_team_and_a_short_request_pass_a_batch(start):
    routers = start()
    for number in range(6):
        routers.send(str(number), 2000)
    await routers.settled(4, 4000)
    routers.send("other team", 3000, team="b")
    routers.send("short", 300)
    assert await routers.settled(6, 4000) > {"other team", "short"}


async def test_a_padded_request_holds_only_what_the_engine_counts(start):
    routers = start()
    routers.send("padded", 1_000_000)
    await routers.settled(1)
    routers.send("large", 7000, team="b")
    await routers.settled(1, 7000)
    await routers.running["padded"].resize(20)
    await routers.settled(2)


async def test_padded_tools_do_not_make_a_conversations_own_text_pass_for_shared(start):
    routers = start()
    for name in "ab":
        routers.send(
            name, 5000, messages=[{"role": "user", "content": name * 20_000}], tools=[{"unused": "x" * 80_000}]
        )
    await routers.settled(1, 5000)


async def queued_behind_a_full_worker(routers):
    """A turn in the fair queue. Only the first worker has room for it, and that one's slots are taken."""
    fleet, admission = routers._routers[0]
    workers = list(fleet.workers)
    workers[0].concurrency.taken += workers[0].concurrency.free
    turn = Turn.read("q", CHAT_PATH, {}, {"messages": [{"role": "user"}]}, TeamEntry("a"), fleet.deployments[0])
    wait = admission._scheduler.queue(turn, Match(Relation.NEW, "q", None, 100), workers[:1], (), nullcontext)
    waiting = asyncio.create_task(wait)
    await asyncio.wait([waiting], timeout=3 * _REFRESH_S)
    assert not waiting.done()
    return workers[0], waiting


async def test_a_queued_turn_keeps_to_the_worker_that_has_room_for_it(start):
    roomy, waiting = await queued_behind_a_full_worker(start(workers=2))
    roomy.concurrency.taken = 0
    assert (await waiting).worker is roomy


async def test_a_queued_turn_leaves_a_worker_whose_namespace_has_lost_the_name(start):
    worker, waiting = await queued_behind_a_full_worker(start())
    worker.deployment, worker.ready, worker.probed = replace(worker.deployment, model="other"), False, True
    async with asyncio.timeout(30):
        assert await waiting is None


async def test_a_wait_has_a_bound(start):
    routers = start()
    routers.send("a", 7000)
    await routers.settled(1)
    routers.send("b", 7000, max_wait_s=0.2)
    assert await routers.settled(2) == {"a", "b"}


async def test_a_team_has_a_bounded_queue(start):
    routers = start()
    for number in range(1 + MAX_WAITING):
        routers.send(str(number), 7000)
    await routers.settled(1, MAX_WAITING * 7000)
    routers.send("one more", 7000)
    with pytest.raises(ApiError, match="128 requests in the queue"):
        await routers.tasks["one more"]


async def test_a_missed_probe_ends_no_wait_but_a_lost_worker_does(start):
    routers = start()
    routers.send("a", 7000)
    await routers.settled(1)
    routers.send("b", 7000)
    await routers.settled(1, 7000)
    [worker] = routers.running["a"].workers
    worker.ready, worker.probed = False, True
    await asyncio.sleep(3 * POLL_S)
    assert set(routers.running) == {"a"}
    worker.listed = False
    await routers.settled(2)
    assert routers.running["b"].workers == ()


async def test_the_hold_of_a_router_that_died_lapses(start):
    routers = start(count=2)
    routers.send("a", 7000)
    await routers.settled(1)
    routers.send("b", 7000)
    await routers.settled(1, 7000)
    routers.now += 4 * RENEW_S
    assert await routers.settled(2) == {"a", "b"}


@pytest.mark.parametrize("lacking", ["size", "redis"])
async def test_nothing_waits_without_the_caches_size_or_without_redis(start, lacking):
    down = Connection(f"redis://127.0.0.1:{free_ports(1)[0]}")
    routers = start(cache_tokens=None) if lacking == "size" else start(on=down)
    for name in "abc":
        routers.send(name, 7000)
    assert await routers.settled(3) == {"a", "b", "c"}


@pytest.mark.parametrize(("gaps_s", "running"), [([90] * 8, 2), ([90, 1] * 4, 1)], ids=["slow", "mixed"])
async def test_agents_wait_for_each_other_unless_all_their_tools_are_too_slow_to_hold_for(start, gaps_s, running):
    routers = start()
    [(fleet, admission)] = routers._routers
    for number, gap_s in enumerate(gaps_s):
        previous = Conversation("c", fleet.workers[0].name, "tip", awaited=f"tool {number}")
        turn = Turn.read("r", CHAT_PATH, {}, {"messages": []}, TeamEntry("a"), fleet.deployments[0])
        admission._gaps.note_arrival(replace(turn, time=gap_s), Match(Relation.NEXT, "c", previous, 0))
    for name in "ab":
        routers.send(name, 6000, previous=replace(previous, id=name))
    await routers.settled(running, 6000 * (2 - running))
    assert await routers.held() == [running]
