"""The router's own recognition, admission and placement, on a real Redis, in front of simulated workers.

It gets what a real one gets: a request's text, the time of its first token, its usage, and the worker's report.
"""

import asyncio
import dataclasses
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import cast

import simpy
from msgspec.structs import replace

from cairn_bench.trace.cluster import Cluster, Outcome, Process, SimulatedWorker
from cairn_bench.trace.traffic import Part, Request
from cairn_bench.workload import READ_TOOL
from cairn_engines.adapter import Adapter
from cairn_engines.client import Session
from cairn_engines.wire import CHAT_PATH, Report, Status
from cairn_prompt.policy import Rules
from cairn_router.background.demand import needs_of
from cairn_router.background.load_sharing import share_load
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.matching import Match
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.load import Load
from cairn_router.fleet.speeds import PoolSpeeds
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling.admission import POLL_S, Admission
from cairn_router.scheduling.claim import RENEW_S, Claim
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.catalog import Catalog, Deployment, TeamEntry, WorkerEntry
from cairn_store.connection import Connection
from cairn_store.conversations import Conversations
from cairn_store.demand import Demand
from cairn_store.holds import Holds
from cairn_store.loads import Loads
from cairn_store.replies import Replies

_POD_PREFIX = "simulated-decode-5f9c7d8b-"
_TEAM = TeamEntry("trace")
# The router cannot tokenise, so it must not be able to tell a message's tokens from its length.
_BYTES_PER_TOKEN = (3, 5)
# Redis expires records by its own clock, which is not the simulated one.
_TTL_S = 24 * 3600


class SimulatedFleet(Fleet):
    """A fleet whose workers are always ready. The URL of each is its number."""

    def __init__(self, cluster: Cluster, connection: Connection, clock: Callable[[], float]) -> None:
        super().__init__(cast(Session, None), connection)
        self._cluster, self._clock, self._pool_speeds = cluster, clock, PoolSpeeds()
        self.resize(range(cluster.workers))

    def resize(self, numbers: Iterable[int]) -> None:
        """To the workers with these numbers."""
        entries = tuple(WorkerEntry(f"{_POD_PREFIX}{n:04}", str(n), "decode", "simulated", "cairn") for n in numbers)
        deployment = Deployment("simulated", entries, "", ttl_s=_TTL_S, rules=Rules(restore=False))
        self.catalog = Catalog((deployment,))
        self._workers = {one.name: self._workers.get(one.name) or self._new(one, deployment) for one in entries}

    def _new(self, entry: WorkerEntry, deployment: Deployment) -> Worker:
        cluster = self._cluster
        engine = cast(Adapter, SimpleNamespace(shares_state=cluster.fetch_tokens_per_s > 0, renderer=None))
        status = Status(deployment.model, slots=cluster.slots, cache_tokens=cluster.cache_tokens)
        return Worker(entry, deployment, engine, Load(self._clock, self._pool_speeds), status=status, ready=True)


class Router:
    def __init__(
        self,
        cluster: Cluster,
        workers: Sequence[SimulatedWorker],
        connection: Connection,
        loop: asyncio.AbstractEventLoop,
        clock: simpy.Environment,
        request_ids: Iterator[str],
    ) -> None:
        def now() -> float:
            return clock.now

        self._workers, self._run, self._clock, self._request_ids = workers, loop.run_until_complete, clock, request_ids
        self.fleet, self._gaps = SimulatedFleet(cluster, connection, now), Gaps()
        self._scheduler = Scheduler(self.fleet, Conversations(connection), now)
        self._holds = Holds(connection)
        self._admission = Admission(self._scheduler, self._holds, self._gaps, now)
        self._queues: defaultdict[object, simpy.Resource] = defaultdict(lambda: simpy.Resource(clock))
        self._tracker = ConversationTracker(Conversations(connection), now)
        self._editor, self._loads = HistoryEditor(Replies(connection)), Loads(connection)

    def share_load(self) -> None:
        self._run(share_load(self.fleet, self._loads))

    def demand(self) -> Demand:
        wanted_tokens = self._admission.wanted_tokens(self.fleet.deployments[0].model)
        return self._run(needs_of(self.fleet.workers, self._holds, wanted_tokens, self._clock.now))

    def serve(self, request: Request) -> Process[Outcome]:
        """The pipeline's steps for a streamed turn, but for the fair queue: a trace has one team."""
        turn = turn_of(request, next(self._request_ids), self.fleet.deployments[0], self._clock.now)
        match = self._gaps.note_arrival(turn, self._run(self._tracker.recognise(turn)))
        if match.previous and (last := self.fleet.worker(match.previous.worker)):
            self._probe(last)
        claim = yield from self._claim(turn, match)
        room_s, renewing = self._clock.now - turn.time, self._clock.process(self._renew(claim))
        workers = claim.workers or self._run(self._scheduler.able_workers(turn, match))
        route = self._run(self._scheduler.route(turn, match, workers, settle=claim.settle))
        self._run(claim.move(route.worker))
        load, peers = route.worker.load, [self._workers[int(url)] for url in route.plan.peers]
        with load.track(route.expected_tokens) as tracked:
            prepared = self._run(self._editor.prepare(turn, match, route.worker))
            worker = self._workers[int(route.worker.entry.url)]
            outcome = yield from worker.serve(request, peers, lambda: load.first_token(tracked))
            load.observe_transfers(Report(0, transfer_s=outcome.fetch_s, transferred_tokens=outcome.fetched_tokens))
            tracked.transfer_s = outcome.fetch_s
            load.observe_reply(tracked, outcome.tokens - outcome.cached_tokens)
        self._probe(route.worker)
        usage = {"prompt_tokens": request.tokens, "total_tokens": request.tokens}
        answers = turn.answers([request.reply()])
        if conversation := self._run(self._tracker.record(turn, match, prepared, route.worker, None, usage, answers)):
            claim.keep(conversation)
        renewing.interrupt()
        self._run(claim.end())
        return dataclasses.replace(outcome, first_token_s=room_s + outcome.first_token_s)

    def _probe(self, worker: Worker) -> None:
        """A real router does so every second."""
        worker.status = replace(worker.status, written_tokens=self._workers[int(worker.entry.url)].written_tokens)

    def _claim(self, turn: Turn, match: Match) -> Process[Claim]:
        """`Admission.claim`, in simulated time."""
        admission, clock = self._admission, self._clock
        claim = admission.new_claim(turn, match)
        queue = self._queues[claim.queue]
        if self._run(admission.take_on_arrival(claim, turn, match, behind_others=bool(queue.users))):
            return claim
        overdue = clock.timeout(turn.deployment.max_wait_for_room_s)
        with admission.waiting(claim, turn), queue.request() as first_in_queue:
            yield first_in_queue | overdue
            while not overdue.processed and not self._run(admission.take_from_queue(claim, turn, match)):
                yield clock.timeout(POLL_S) | overdue
        return claim

    def _renew(self, claim: Claim) -> Process[None]:
        with suppress(simpy.Interrupt):
            while True:
                yield self._clock.timeout(RENEW_S)
                self._run(claim.renew())


def turn_of(request: Request, request_id: str, deployment: Deployment, time_s: float) -> Turn:
    body = {"messages": request.messages(_text), "stream": True} | ({"tools": [READ_TOOL]} if request.agent else {})
    return replace(Turn.read(request_id, CHAT_PATH, {}, body, _TEAM, deployment), time=time_s)


def _text(part: Part) -> str:
    return str(part.id).ljust(round((part.end - part.start) * random.Random(part.id).uniform(*_BYTES_PER_TOKEN)), ".")
