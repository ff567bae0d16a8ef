"""When a turn may run, and on which workers."""

import hashlib
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import msgspec
from msgspec.structs import replace

from cairn_engines.wire import LIVE_S, Plan, PrefillOffer, is_evicted
from cairn_router.conversation.cache_misses import Affinity
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match, Relation
from cairn_router.conversation.tracker import holders, moved_to
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling import placement
from cairn_router.scheduling.canary import choose_revision
from cairn_router.scheduling.fair_queue import FairQueue, Reservation, check_queue_length, queue_limit
from cairn_router.scheduling.placement import Candidate, Demand
from cairn_router.scheduling.shortlist import LENGTH, Shortlists
from cairn_store.catalog import Deployment
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation, Conversations, TurnStart, WorkerOption

_Timer = Callable[[], AbstractContextManager[None]]
_Settle = Callable[[Worker], Awaitable[Worker]]


class Route(msgspec.Struct, frozen=True):
    worker: Worker
    prefill: Worker | None
    """Offered to the worker, which uses it only if it has enough to compute."""
    plan: Plan
    affinity: Affinity
    expected_tokens: int
    """The prompt tokens that are expected to be computed for it."""
    decode: Worker | None = None
    """It writes the reply, if `worker` is the prefill half of a pair."""


class Scheduler:
    def __init__(self, fleet: Fleet, conversations: Conversations, clock: Callable[[], float] = time.time) -> None:
        self._fleet, self._conversations = fleet, conversations
        self._shortlists, self._clock = Shortlists(fleet), clock
        self._queues: defaultdict[str, FairQueue] = defaultdict(FairQueue)

    def beside_canary(self, turn: Turn, match: Match | None) -> Turn:
        """While a canary runs, the turn with the revision that it should go to."""
        if turn.pinned or not (canary := turn.deployment.canary):
            return turn
        held_by = None
        if match and match.previous and match.relation is not Relation.NEW:
            holder = self._fleet.recorded(match.previous.worker, turn.deployment)
            held_by = holder.entry.revision if holder else canary.stable
        revision = choose_revision(canary, turn.id, held_by)
        is_sound = any(worker.in_service for worker in self._fleet.members(turn.deployment, "home", revision))
        return replace(turn, revision=revision if is_sound else None)

    async def has_workers(self, turn: Turn) -> bool:
        shortlist = self._shortlists.of(turn.deployment, "home", turn.revision)
        return shortlist.offers_any or bool(await self._fleet.home_pool(turn.deployment, turn.revision))

    def refuse_if_full(self, turn: Turn) -> None:
        """What the queue would refuse anyway is refused before it costs any work in Redis."""
        team, deployment = turn.team.name, turn.deployment
        waiting = self._queues[deployment.model].waiting(team)
        if not waiting or waiting < queue_limit(deployment.home_count):
            return
        if not any(worker.concurrency.free > 0 for worker in self._fleet.pool(deployment, "home", turn.revision)):
            check_queue_length(team, waiting, deployment.home_count)

    def unfit_for(self, turn: Turn) -> list[Worker]:
        """While a rollout turns adapters on, the old workers take none."""
        entries = (entry for entry in turn.deployment.workers if not entry.takes_adapters) if turn.lora else ()
        return list(filter(None, (self._fleet.worker(entry.name) for entry in entries)))

    async def queue(
        self, turn: Turn, match: Match, roomy: Sequence[Worker], failed: Collection[Worker], timer: _Timer
    ) -> Reservation | None:
        """Waits until a home worker can take one more request. None if no worker is left to try.

        Beside a canary, a failure sends it to the stable revision, and it takes any revision rather than none.
        """
        canary = None if turn.pinned else turn.deployment.canary
        if canary and failed:
            turn = replace(turn, revision=canary.stable)
        reservation = await self._queue(turn, match, roomy, failed, timer)
        if canary and not reservation:
            return await self._queue(replace(turn, revision=None), match, (), failed, timer)
        return reservation

    async def _queue(
        self, turn: Turn, match: Match, roomy: Sequence[Worker], failed: Collection[Worker], timer: _Timer
    ) -> Reservation | None:
        """A conversation waits for the worker with its KV cache, unless it would get its first token sooner elsewhere.

        Nobody knows when a reply will end, so it also moves once it has waited for as long as the move takes.
        It keeps to the `roomy` workers, which had room for it, for as long as one of those serves.
        """
        if not (workers := roomy if roomy and not failed else await self.able_workers(turn, match, failed)):
            return None
        demand, holder = self._demand(turn, match)
        best = min(workers, key=lambda worker: placement.cost_s(demand, _candidate(worker)))
        # Only one new conversation waits for its document, or a whole batch would queue there beside idle workers.
        stays = best is holder and (demand.settled or (demand.prefers_holder and not best.concurrency.waiting))
        queue = self._queues[turn.deployment.model]
        reservation = Reservation(queue, turn.team.name, [best] if stays else workers, turn.choices)
        if queue.take(reservation):
            reservation.workers = workers
            return reservation

        queued_at, shortlist = self._clock(), partial(self._shortlists.of, turn.deployment, "home", turn.revision)

        async def refresh() -> Sequence[Worker]:
            if stays and shortlist().offers(best):
                waited_s, others = self._clock() - queued_at, shortlist().draw([*failed, best])
                able = [best, *(one for one in others if placement.cost_s(demand, _candidate(one)) <= waited_s)]
            else:
                able = [one for one in roomy if shortlist().offers(one, failed)]
                able += await self.able_workers(turn, match, failed)
            if able:
                return [one for one in dict.fromkeys(able) if one in roomy or not one.status.cache_tokens] or able
            # A worker that is too busy to answer a probe still works its way through the queue.
            members = self._fleet.members(turn.deployment, "home", turn.revision)
            return [one for one in reservation.workers if one in members and not one.health.hung]

        with (
            timer(),
            best.load.track(placement.tokens_to_compute(demand, _candidate(best))),
            best.concurrency.awaited(),
        ):
            return reservation if await queue.wait(reservation, turn.deployment.home_count, refresh) else None

    async def place(
        self,
        turn: Turn,
        match: Match,
        reservation: Reservation,
        failed: Collection[Worker],
        settle: _Settle | None = None,
    ) -> Route:
        """Chooses among the workers that can take one more request now."""
        free = [
            worker for worker in reservation.workers if worker.concurrency.free > 0 and worker is not reservation.worker
        ]
        route = await self.route(turn, match, [*filter(None, [reservation.worker]), *free], failed, settle)
        reservation.queue.move(reservation, route.worker)
        return route

    async def able_workers(self, turn: Turn, match: Match, failed: Collection[Worker] = ()) -> list[Worker]:
        """The few workers that are worth weighing for a turn."""
        demand, holder = self._demand(turn, match)
        shortlist = self._shortlists.of(turn.deployment, "home", turn.revision)
        if holder and shortlist.offers(holder, failed) and placement.stays(demand, _candidate(holder)):
            return [holder]
        return await self.shortlisted(turn, match, failed)

    def home(self, turn: Turn, match: Match) -> Worker | None:
        """The worker that may hold more of it than the system prompt."""
        return self._holder(turn.deployment, match.builds_on)

    def worth_moving_to(self, turn: Turn, match: Match, workers: list[Worker], waited_s: float = 0) -> list[Worker]:
        """Those on which a turn may look for room. Computing its history elsewhere would delay others too."""
        demand, holder = self._demand(turn, match)
        if not demand.prefers_holder or holder not in workers:
            return workers
        home = _candidate(holder)
        return [one for one in workers if placement.is_worth_moving(demand, home, _candidate(one), waited_s)]

    async def shortlisted(self, turn: Turn, match: Match, failed: Collection[Worker] = ()) -> list[Worker]:
        holder = self._holder(turn.deployment, match.previous)
        if workers := self._shortlists.of(turn.deployment, "home", turn.revision).draw(failed, holder):
            return workers
        able = await self._fleet.home_pool(turn.deployment, turn.revision)
        return sorted((one for one in able if one not in failed), key=lambda one: one is not holder)[:LENGTH]

    async def route(
        self,
        turn: Turn,
        match: Match,
        workers: Sequence[Worker],
        failed: Collection[Worker] = (),
        settle: _Settle | None = None,
    ) -> Route:
        """Chooses one of these workers, and the one to help it. `settle` may overrule that, for lack of room."""
        demand, holder = self._demand(turn, match)
        candidates = {worker: _candidate(worker) for worker in workers}
        try:
            worker = await self._begin(turn, match, demand, candidates)
            if settle and (roomy := await settle(worker)) is not worker and roomy in candidates:
                await self._conversations.remove_from_live(match.conversation, worker.name)
                worker = await self._begin(turn, match, demand, {roomy: candidates[roomy]})
        except StoreUnavailable:
            able = [one for one in self._fleet.pool(turn.deployment, "home", turn.revision) if one not in failed]
            worker = _by_hash(turn, able or workers)

        prefill, handover = (None, None) if turn.cold else self.offer_prefill(turn.deployment, worker, match.previous)
        # A tool step on the same worker resumes from its own reply. Other turns may need KV cache that a peer has.
        local = (
            worker is holder
            and match.relation is Relation.NEXT
            and turn.last_role == "tool"
            and worker.status.keeps_replies
        )
        decode = _least_loaded(worker.partners, match.tokens, failed)
        plan = Plan(
            tenant=turn.scope.tenant,
            conversation=match.conversation,
            peers=self.peer_urls(match.previous, worker) if match.previous and not local else (),
            handover=handover,
            cold=turn.cold,
            parent=match.succeeds.id if match.succeeds else None,
            request_id=turn.id,
            edited=match.relation is Relation.EDIT,
            one_off=match.one_off,
            decode_url=decode.entry.address if decode else None,
        )
        affinity = _affinity(worker, holder or self._last_worker(turn.deployment, match.previous), holder, failed)
        expected_tokens = placement.tokens_to_compute(demand, candidates.get(worker) or _candidate(worker))
        return Route(worker, prefill, plan, affinity, expected_tokens, decode)

    async def relocate(self, turn: Turn, conversation: Conversation) -> tuple[Worker, Conversation] | None:
        """Place a conversation between its turns, as a new one is placed. None if it has gone on meanwhile."""
        if not await self._conversations.awaits_next_turn(conversation):
            return None
        match = Match(Relation.NEW, conversation.id, None, conversation.tokens)
        if not (workers := await self.able_workers(turn, match)):
            return None
        # Placement stores the turn's id as the record's newest digest. No turn runs here, so that digest must stay.
        worker = (await self.route(replace(turn, id=conversation.tip), match, workers)).worker
        moved = moved_to(worker, conversation)
        return (worker, moved) if await self._conversations.note_move(moved) else None

    def offer_prefill(
        self, deployment: Deployment, decode: Worker, conversation: Conversation | None = None
    ) -> tuple[Worker, PrefillOffer] | tuple[None, None]:
        if not decode.engine.shares_state:
            return None, None
        shortlist = self._shortlists.of(deployment, "helper", decode.entry.revision)
        begun = self._fleet.worker(conversation.prefilling) if conversation else None
        able = [begun] if begun and shortlist.offers(begun) else shortlist.draw()
        pool = {worker.name: worker for worker in able if _can_share(worker, decode)}
        if not pool or not decode.load.transfers_pay:
            return None, None
        best = placement.rank(Demand(deployment.min_tokens), map(_candidate, pool.values()))[0]
        return pool[best.name], PrefillOffer(pool[best.name].entry.address, decode.entry.address, deployment.min_tokens)

    def peer_urls(self, conversation: Conversation, worker: Worker) -> tuple[str, ...]:
        if not worker.engine.shares_state or not worker.load.transfers_pay:
            return ()
        peers = filter(None, map(self._fleet.worker, holders(conversation)))
        return tuple(
            peer.entry.address for peer in peers if peer is not worker and peer.ready and _can_share(peer, worker)
        )

    def _demand(self, turn: Turn, match: Match) -> tuple[Demand, Worker | None]:
        """With the worker that holds its KV cache."""
        if (holder := self._holder(turn.deployment, match.previous)) is None:
            return Demand(match.tokens, one_off=match.one_off), None
        if not match.opens:
            return Demand(match.tokens, match.shared_tokens, holder.name, settled=True), holder
        # Every worker soon has a shared system prompt, so it must not draw new conversations to the last that had it.
        system_tokens = min(match.shared_tokens, turn.chain.system.size // BYTES_PER_TOKEN)
        demand = Demand(
            match.tokens, match.shared_tokens, holder.name, common_tokens=system_tokens, one_off=match.one_off
        )
        return demand, holder

    def _holder(self, deployment: Deployment, conversation: Conversation | None) -> Worker | None:
        if conversation is None or (worker := self._last_worker(deployment, conversation)) is None:
            return None
        now = worker.status
        is_gone = is_evicted(conversation.tokens, conversation.written_tokens, now.written_tokens, now.cache_tokens)
        return None if is_gone else worker

    def _last_worker(self, deployment: Deployment, conversation: Conversation | None) -> Worker | None:
        """A worker that has restarted holds nothing. One that now serves another model must not see the prompt."""
        if conversation is None or (worker := self._fleet.recorded(conversation.worker, deployment)) is None:
            return None
        is_same = worker.deployment.model == deployment.model and conversation.boot in ("", worker.boot)
        return worker if worker.ready and is_same else None

    async def _begin(self, turn: Turn, match: Match, demand: Demand, candidates: Mapping[Worker, Candidate]) -> Worker:
        named = {candidate.name: worker for worker, candidate in candidates.items()}
        workers = candidates.values() if demand.settled else placement.open_to(demand, list(candidates.values()))
        if turn.cold:
            return named[placement.rank(demand, workers)[0].name]
        ttl_s = turn.deployment.ttl_s
        beginning = TurnStart(
            id=match.conversation,
            team=turn.team.name,
            request=turn.id,
            options=[
                WorkerOption(one.name, placement.cost_s(demand, one), placement.work_ms(demand, one)) for one in workers
            ],
            crowding_s=placement.crowding_s(demand),
            live_s=min(ttl_s, LIVE_S),
            ttl_s=ttl_s,
            one_off=match.one_off,
            session=turn.session,
            leaves=(match.succeeds.worker, match.succeeds.id) if match.succeeds else None,
            now=self._clock(),
        )
        return named[await self._conversations.begin(beginning)]


def _affinity(worker: Worker, last: Worker | None, holder: Worker | None, failed: Collection[Worker]) -> Affinity:
    """`last` ran the turn before, and is the `holder` too unless it has evicted that."""
    if worker is last:
        return "same"
    if last is None or last in failed:
        return "lost"
    return "moved" if holder else "evicted"


def _candidate(worker: Worker) -> Candidate:
    load, status = worker.load, worker.status
    return Candidate(
        worker.name,
        load.prefill_tokens_per_s.value,
        load.backlog_tokens,
        load.slot_wait_s(status),
        load.fetch_tokens_per_s.value if worker.engine.shares_state and load.transfers_pay else None,
        status.free_tokens,
        load.seconds_per_request.value,
        load.busy_share,
        status.slots,
        load.requests,
    )


def _least_loaded(decodes: Sequence[Worker], tokens: int, failed: Collection[Worker]) -> Worker | None:
    """The decode half of a pair keeps no cache, so only its load and its room count."""

    def burden(worker: Worker) -> tuple[bool, bool, int, int]:
        """Its own count of waiting requests is up to a second old, so in a tie the routers' count decides."""
        status = worker.status
        lacks_room = status.free_tokens is not None and status.free_tokens < tokens
        return worker.health.ejected, lacks_room, max(worker.load.requests, status.waiting), worker.load.requests

    if not (able := [worker for worker in decodes if worker.ready and worker not in failed]):
        return None
    return min(random.sample(able, min(len(able), LENGTH)), key=burden)


def _can_share(one: Worker, other: Worker) -> bool:
    alike = (one.entry.kind, one.entry.revision) == (other.entry.kind, other.entry.revision)
    related = (one.deployment.model, one.deployment.token) == (other.deployment.model, other.deployment.token)
    return alike and related and one.engine.shares_state and other.engine.shares_state


def _by_hash(turn: Turn, workers: Iterable[Worker]) -> Worker:
    """Rendezvous hashing on what every turn of a conversation has in common, for when there is no Redis."""
    opening = turn.session or (turn.chain.links or [turn.chain.system])[0].digest
    return max(workers, key=lambda worker: hashlib.sha256(f"{opening} {worker.name}".encode()).digest())
