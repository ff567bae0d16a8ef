"""Letting a turn onto a worker once its conversation has room there, and keeping that room between its turns."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from itertools import compress, count
from weakref import WeakValueDictionary

from msgspec.structs import replace

from cairn_router.conversation.gaps import ANYTHING, Gaps
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling import room
from cairn_router.scheduling.fair_queue import check_queue_length
from cairn_router.scheduling.room import Cache, Need
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation
from cairn_store.holds import Hold, Holds

POLL_S = 0.1
"""How often the first turn of a queue looks for room."""

RENEW_S = 10
"""How often a running request renews its hold."""

_UNEXPECTED_HOLD_S = 1


class Claim:
    """One turn's hold. Without Redis, or on an engine that does not tell its size, it holds nothing."""

    def __init__(self, turn: Turn, match: Match, holds: Holds, gaps: Gaps, clock: Callable[[], float]) -> None:
        self._turn, self._match, self._holds, self._gaps, self._clock = turn, match, holds, gaps, clock
        previous = match.succeeds
        # A branch takes its parent's room, unless that is still running.
        self._parent = previous if previous and previous.id != match.conversation and not previous.asked else None
        self._follows = None if self._parent else previous
        self._hold = self._sized(match.tokens)
        self._worker: Worker | None = None
        self._stale = [(self._follows.worker, self._follows.id)] if self._follows else []
        self._kept: Hold | None = None
        self.workers: Sequence[Worker] = ()
        """Those that had room for it. With none, any will do."""
        self.first: Worker | None = None
        """The worker that it tried as it came."""

    @property
    def queue(self) -> tuple[object, ...]:
        """Each group waits in an order of its own, and so do people's turns."""
        return self._turn.deployment.model, self._turn.revision, self._hold.group, self._match.by_person

    async def take(
        self, workers: Sequence[Worker], first: Worker | None, *, at_home: bool = False, behind_others: bool = False
    ) -> bool:
        """True if it may run now. A turn that has just come names the worker to try `first`, and if that is its home.

        The hold is written as the others are read, and taken back if it did not fit. So two routers cannot both take
        the last room, and a turn that fits takes one round trip. One that is likely to wait reads first, since even a
        moment's hold could pause a conversation that comes back just then.
        """
        if not all(worker.status.cache_tokens for worker in workers):
            self.workers = workers
            return True
        home, self.first = first if at_home else None, self.first or first
        target, need = home if behind_others else first, self._need(behind_others=behind_others)
        try:
            for _ in range(len(workers) + 1):
                caches = dict(zip(workers, map(_cache, workers, await self._put(target, workers)), strict=True))
                roomy = list(compress(workers, room.roomy(need, list(caches.values()), caches[home] if home else None)))
                if target in roomy:
                    self.workers = roomy
                    return True
                if (target := next(iter(roomy), None)) is None:
                    break
            if self._worker:
                await self._put(None)
        except StoreUnavailable:
            return True
        return False

    async def settle(self, chosen: Worker) -> Worker:
        """Placement's choice, unless another turn has taken its room since. Then the worker that it had room on."""
        if (held := self._worker) and chosen is not held and chosen.status.cache_tokens:
            with suppress(StoreUnavailable):
                [holds] = await self._put(chosen, [chosen])
                return chosen if room.has_room(self._need(), _cache(chosen, holds)) else held
        return chosen

    async def move(self, worker: Worker) -> None:
        """To where the turn runs, whether or not there is room."""
        if worker is not self._worker and worker.status.cache_tokens:
            with suppress(StoreUnavailable):
                await self._put(worker)

    async def resize(self, tokens: int) -> None:
        """To the engine's count. The estimate went by the request's bytes, which its caller can pad."""
        error = abs(tokens - self._hold.tokens)
        self._hold = self._sized(tokens)
        if self._worker and not room.is_short(error, self._worker.status.cache_tokens or 0):
            await self.renew()

    async def renew(self) -> None:
        if self._worker:
            with suppress(StoreUnavailable):
                await self._put(self._worker)

    def keep(self, conversation: Conversation) -> None:
        """The room stays for as long after the reply as the next turn is worth waiting for."""
        if not self._worker or not (capacity := self._worker.status.cache_tokens):
            return
        hold = _hold_of(self._turn, conversation.id, conversation.tokens, attended=conversation.attended)
        if room.is_short(hold.tokens - hold.prefix_tokens, capacity):
            return
        if hold_s := self._hold_s(conversation.awaited, self._worker):
            until = conversation.ended_at + (min(hold_s, _UNEXPECTED_HOLD_S) if conversation.ahead_skipped else hold_s)
            gap_s = self._gaps.usual_s(self._turn.team.caller, conversation.awaited)
            self._kept = replace(hold, until=until, idle_since=conversation.ended_at, usual_gap_s=gap_s)

    async def end(self) -> None:
        if self._worker:
            with suppress(StoreUnavailable):
                await self._put(self._worker if self._kept else None)

    def _sized(self, tokens: int) -> Hold:
        match = self._match
        hold = _hold_of(self._turn, match.conversation, tokens, attended=match.attended)
        if not self._parent:
            return hold
        shared = min(match.shared_tokens, tokens - (match.tokens - match.shared_tokens))
        return replace(hold, parent=self._parent.id, parent_tokens=shared)

    def _need(self, *, behind_others: bool = False) -> Need:
        follows = self._follows.id if self._follows else None
        return Need(self._hold, self._clock(), follows, self._match.by_person, behind_others)

    async def _put(self, worker: Worker | None, read: Sequence[Worker] = ()) -> list[list[Hold]]:
        """Takes the hold from where it was. At first that is where the turn before left it."""
        now, drop = self._clock(), self._stale
        put = (worker.name, self._kept or self._running_on(worker, now)) if worker else None
        self._worker, self._stale = worker, [(worker.name, self._hold.conversation)] if worker else []
        return await self._holds.exchange(now, [one.name for one in read], drop, put, team=self._turn.team.name)

    def _running_on(self, worker: Worker, now: float) -> Hold:
        fleeting = self._match.succeeds is not None and not self._hold_s(ANYTHING, worker)
        return replace(self._hold, until=now + 3 * RENEW_S, fleeting=fleeting)

    def _hold_s(self, awaited: str, worker: Worker) -> float:
        limit_s = room.hold_limit_s(worker.status.cache_tokens or 0, worker.load.prefill_tokens_per_s.value)
        return self._gaps.hold_s(self._turn.team.caller, awaited, limit_s)


class Admission:
    def __init__(self, scheduler: Scheduler, holds: Holds, gaps: Gaps, clock: Callable[[], float] = time.time) -> None:
        self._scheduler, self._holds, self._gaps, self._clock = scheduler, holds, gaps, clock
        self._queues: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()
        self._arrivals = count()
        self._waiting: Counter[tuple[str, str]] = Counter()
        self.waiting_tokens: Counter[str] = Counter()
        """For each model, the room that this router's turns wait for."""

    @asynccontextmanager
    async def claim(
        self, turn: Turn, match: Match, timer: Callable[[], AbstractContextManager[None]]
    ) -> AsyncIterator[Claim]:
        """Waits for room, but no longer than the model allows."""
        claim = self.new_claim(turn, match)

        async def renew() -> None:
            while True:
                await asyncio.sleep(RENEW_S)
                await claim.renew()

        renewing = asyncio.create_task(renew())
        try:
            queue = self._queues.get(claim.queue)
            if not await self.take_on_arrival(claim, turn, match, behind_others=bool(queue and queue.locked())):
                with timer(), claim.first.concurrency.awaited() if claim.first else nullcontext():
                    await self._wait(claim, turn, match)
            yield claim
        finally:
            renewing.cancel()
            await asyncio.shield(claim.end())

    def new_claim(self, turn: Turn, match: Match) -> Claim:
        return Claim(turn, match, self._holds, self._gaps, self._clock)

    async def take_on_arrival(self, claim: Claim, turn: Turn, match: Match, *, behind_others: bool) -> bool:
        if not (workers := await self._scheduler.able_workers(turn, match)):
            return True
        # Behind others it keeps every worker, since only now can it pass them to a half-empty one.
        if not behind_others:
            workers = self._scheduler.worth_moving_to(turn, match, workers)
        # New conversations start at each worker in turn, which is how placement will spread them.
        home = self._scheduler.home(turn, match)
        first = home if home and home in workers else workers[next(self._arrivals) % len(workers)]
        if await claim.take(workers, first, at_home=first is home, behind_others=behind_others):
            return True
        # Only its home may have been weighed, and in the queue it would not pass to a half-empty worker.
        others = await self._scheduler.shortlisted(turn, match) if behind_others and workers == [home] else ()
        return len(others) > 1 and await claim.take(others, None, behind_others=True)

    async def take_from_queue(self, claim: Claim, turn: Turn, match: Match) -> bool:
        if workers := await self._scheduler.shortlisted(turn, match):
            waited_s = max(0, self._clock() - turn.time)
            return await claim.take(self._scheduler.worth_moving_to(turn, match, workers, waited_s), None)
        # A worker that is too busy to answer a probe is soon back. Its whole queue must not fail meanwhile.
        return not (claim.first and claim.first.listed and not claim.first.health.hung)

    async def has_spare_room(
        self, turn: Turn, conversation: Conversation, worker: Worker, *, copies: int = 1, outdated_tokens: int = 0
    ) -> bool:
        """Computing this conversation's state would evict none that is held. Raises `StoreUnavailable`."""
        if not worker.status.cache_tokens:
            return True
        [held] = await self._holds.exchange(self._clock(), [worker.name], team=turn.team.name)
        return room.fits(
            _hold_of(turn, conversation.id, conversation.tokens), _cache(worker, held), copies, outdated_tokens
        )

    async def _wait(self, claim: Claim, turn: Turn, match: Match) -> None:
        model, team = turn.deployment.model, turn.team.name
        check_queue_length(team, self._waiting[model, team], turn.deployment.home_count)
        queue = self._queues.setdefault(claim.queue, asyncio.Lock())
        self._waiting[model, team] += 1
        self.waiting_tokens[model] += match.tokens
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(turn.deployment.max_wait_for_room_s), queue:
                    while not await self.take_from_queue(claim, turn, match):
                        await asyncio.sleep(POLL_S)
        finally:
            self._waiting[model, team] -= 1
            self.waiting_tokens[model] -= match.tokens


def _hold_of(turn: Turn, conversation: str, tokens: int, *, attended: bool = False) -> Hold:
    """The conversations that a team's people attend are a group apart, so that its batch jobs cannot crowd them out."""
    system, group = turn.chain.system, turn.team.name + " people" * attended
    # Tools can be padded with text that is never rendered, and what follows them must not then pass for shared.
    prefix_tokens = min(system.size // BYTES_PER_TOKEN, tokens - (turn.chain.tip.size - system.size) // BYTES_PER_TOKEN)
    return Hold(0, conversation, group, tokens, system.digest[:12], max(0, prefix_tokens))


def _cache(worker: Worker, holds: Sequence[Hold]) -> Cache:
    return Cache(worker.status.cache_tokens or 0, holds, worker.load.prefill_tokens_per_s.value)
