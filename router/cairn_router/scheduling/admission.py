"""Letting a turn onto a worker once its conversation has room there."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from itertools import count
from weakref import WeakValueDictionary

from cairn_engines.client import CONTEXT_EXCEEDED, FAILURES, ServerError
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.matching import Match
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling import room
from cairn_router.scheduling.claim import RENEW_S, Claim, cache_of, hold_of
from cairn_router.scheduling.fair_queue import check_queue_length
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.conversations import Conversation
from cairn_store.holds import Hold, Holds

POLL_S = 0.1
"""How often the first turn of a queue looks for room."""


class Admission:
    def __init__(self, scheduler: Scheduler, holds: Holds, gaps: Gaps, clock: Callable[[], float] = time.time) -> None:
        self._scheduler, self._holds, self._gaps, self._clock = scheduler, holds, gaps, clock
        self._queues: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()
        self._arrivals = count()
        self._waiting: defaultdict[tuple[str, str], dict[Claim, Hold]] = defaultdict(dict)
        """By model and group."""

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
        instead = workers if behind_others else self._scheduler.worth_moving_to(turn, match, workers)
        # New conversations start at each worker in turn, which is how placement will spread them.
        home = self._scheduler.home(turn, match)
        first = home if home and home in workers else instead[next(self._arrivals) % len(instead)]
        if await claim.take(workers, first, instead, at_home=first is home, behind_others=behind_others):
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
        hold = hold_of(turn, conversation.id, conversation.opening, turn.team.name, conversation.tokens, worker)
        return room.fits(hold, cache_of(worker, held), copies, outdated_tokens)

    def wanted_tokens(self, model: str) -> int:
        """The room that this router's turns wait for."""
        of_groups = (holds for (its_model, _), holds in self._waiting.items() if its_model == model)
        return room.used_tokens([hold for holds in of_groups for hold in holds.values()])

    @contextmanager
    def waiting(self, claim: Claim, turn: Turn) -> Iterator[None]:
        holds = self._waiting[turn.deployment.model, claim.group]
        holds[claim] = claim.hold_on(claim.first)
        try:
            yield
        finally:
            del holds[claim]

    async def _wait(self, claim: Claim, turn: Turn, match: Match) -> None:
        waiting = len(self._waiting[turn.deployment.model, claim.group])
        check_queue_length(turn.team.name, waiting, turn.deployment.home_count)
        with suppress(TimeoutError):
            async with asyncio.timeout(turn.deployment.max_wait_for_room_s):
                if not await self._can_never_fit(claim, turn, match):
                    await self._wait_in_queue(claim, turn, match)

    async def _wait_in_queue(self, claim: Claim, turn: Turn, match: Match) -> None:
        queue = self._queues.setdefault(claim.queue, asyncio.Lock())
        with self.waiting(claim, turn):
            async with queue:
                while not await self.take_from_queue(claim, turn, match):
                    await asyncio.sleep(POLL_S)

    async def _can_never_fit(self, claim: Claim, turn: Turn, match: Match) -> bool:
        """Its engine will refuse it, so it must hold up no queue. It is counted, since an estimate can be padded."""
        may_be_cut = turn.body.get("truncate_prompt_tokens") or turn.deployment.rules.max_history_tokens is not None
        if may_be_cut or not (turn.chat and claim.first and match.tokens > (claim.first.status.cache_tokens or 0)):
            return False
        try:
            tokens = await claim.first.count_tokens(turn.deployment, turn.body) or match.tokens
        except FAILURES as error:
            return isinstance(error, ServerError) and error.code == CONTEXT_EXCEEDED
        await claim.resize(tokens)
        workers = await self._scheduler.shortlisted(turn, match)
        return all(tokens > (worker.status.cache_tokens or 0) for worker in workers)
