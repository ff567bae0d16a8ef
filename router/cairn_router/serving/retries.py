"""Whether a turn that failed on a worker goes to another, and what its failures count against."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Protocol

import msgspec
from msgspec.structs import replace

from cairn_engines.adapter import CannotContinue
from cairn_engines.client import FAILURES, ServerError, Unreachable
from cairn_engines.error_text import presentable
from cairn_router.conversation.matching import Match
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import none_ready
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError, raise_if_client_error, unavailable, worker_busy
from cairn_router.scheduling.fair_queue import Reservation
from cairn_router.scheduling.scheduler import Scheduler
from cairn_router.scheduling.standby import Standby
from cairn_router.serving.attempt import Cut
from cairn_router.serving.reply_stream import ReplyStream
from cairn_router.telemetry.request_log import RequestLog

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
"""In a row, with nothing new for the client."""
_REFUSALS = (404, 409, 429, 503)


class _Attempt(Protocol):
    @property
    def culprit(self) -> Worker: ...

    @property
    def workers(self) -> list[Worker]: ...

    def cut(self) -> Cut: ...


class Retries:
    def __init__(
        self, turn: Turn, client: ReplyStream, log: RequestLog, scheduler: Scheduler, standby: Standby
    ) -> None:
        self._client, self._log, self._scheduler, self._standby = client, log, scheduler, standby
        self.turn = turn
        """As the next attempt is to have it."""
        self.cut: Cut | None = None
        self._failed_at: dict[Worker, float] = {}
        self._unserved: set[Worker] = set()
        self._busy: dict[Worker, ApiError] = {}
        self._attempts = 0
        self._died: list[Callable[[], bool]] = []
        """For each worker that failed while it had the request, whether that is known to have been its end."""
        self._cause = ""
        self._held_since: float | None = None

    def failed(self) -> list[Worker]:
        """Those not to try: the unfit, the culprits, and the halves of pairs that they leave with no other half."""
        culprits = self._culprits()
        halves = (half for culprit in culprits for half in culprit.partners)
        stranded = (half for half in halves if not any(one.ready and one not in culprits for one in half.partners))
        return [*self._scheduler.unfit_for(self.turn), *culprits, *stranded]

    async def queue(self, match: Match, roomy: Sequence[Worker] = ()) -> Reservation:
        """Waits for a place on a worker that has not failed it, and if need be for such a worker to come."""
        while not (place := await self._scheduler.queue(self.turn, match, roomy, self.failed(), self._log.queueing)):
            await self.wait_for_worker()
            roomy = ()
        return place

    async def wait_for_worker(self) -> None:
        self._held_since = self._held_since or time.monotonic()
        with self._log.queueing():
            turn = await self._standby.wait(self.turn, self._held_since, self.failed, self._is_hopeless)
        if turn is None:
            raise self._last_error("no other worker of its revision is ready")
        self.turn = turn

    @asynccontextmanager
    async def on_failure_of(self, attempt: _Attempt) -> AsyncIterator[None]:
        """Swallows the worker's failure if another worker may be tried. Otherwise raises the client's error."""
        try:
            try:
                yield
            except FAILURES as error:
                self._note_failure(attempt, error)
            else:
                self._note_success(attempt.workers)
        except CannotContinue as obstacle:
            raise self._last_error(str(obstacle)) from obstacle

    def _note_failure(self, attempt: _Attempt, error: Exception) -> None:
        worker, committed = attempt.culprit, self._client.committed
        try:
            raise_if_client_error(error)
        except ApiError as refusal:
            if self.cut:  # It is about the reply's start, which the client did not send.
                raise CannotContinue("another worker refuses its start") from refusal
            raise
        logger.warning("the request failed on %s: %r", worker.name, error)
        self._failed_at[worker], self._cause = time.monotonic(), f"The worker {worker.name} failed. {_describe(error)}"
        self._log.failed_revisions.add(worker.entry.revision)
        if isinstance(error, Unreachable):
            worker.mark_down(error)
        elif worker.entry.state != "draining" and worker.listed:
            self._note_suspicion(worker, error)
        if busy := worker_busy(error):
            self._busy[worker] = busy
        elif committed:
            worker.count_failure()
        else:
            self._unserved.add(worker)
        self._attempts += 1
        if committed:
            self._go_on_from(attempt)
        # The request may be what kills them. Whether the last one has died shows only at its next probe.
        if self._attempts == MAX_ATTEMPTS or any(has_died() for has_died in self._died[:-1]):
            raise self._last_error("several workers have failed with it")

    def _note_suspicion(self, worker: Worker, error: Exception) -> None:
        """vLLM answers with an error as it dies."""
        failed_at = self._failed_at[worker]
        if isinstance(error, ServerError) and error.status in _REFUSALS:
            return
        is_sure = self._client.committed or not isinstance(error, ServerError)
        self._died.append(lambda: is_sure or not worker.ready or worker.up_since > failed_at)

    def _go_on_from(self, attempt: _Attempt) -> None:
        before, self.cut = self.cut, attempt.cut()
        if before is None or before.seam.reply != self.cut.seam.reply:
            self._attempts, self._held_since = 0, None
            self._log.cut(attempt.workers[-1].name)
        self.turn = replace(self.turn, revision=attempt.culprit.entry.revision, pinned=True)

    def _note_success(self, workers: list[Worker]) -> None:
        """Only now is it known that the request was not to blame for its failures."""
        self._log.served_by = workers[0].entry.revision
        for worker in workers:
            worker.health.served()
        for failed in self._unserved.difference(workers):
            failed.count_failure()

    def _culprits(self) -> list[Worker]:
        """One that has been down since, and is back, may be tried again."""
        return [worker for worker, failed_at in self._failed_at.items() if worker.up_since <= failed_at]

    def _is_hopeless(self) -> bool:
        """A worker that failed the request is sound, so nothing is about to replace it."""
        sound = (one for one in self._culprits() if one.listed and one.ready and one.entry.state != "draining")
        return any(one in self._busy or one.probed_at > self._failed_at[one] for one in sound)

    def _last_error(self, obstacle: str) -> ApiError:
        if self._client.committed:
            return unavailable(f"{self._cause} The reply cannot be continued, because {obstacle}.")
        if self._busy:
            # Kept here once raised, its traceback would make a cycle that holds the request's body.
            busy, self._busy = self._busy, {}
            return min(busy.values(), key=attrgetter("retry_after_s"))
        if self._cause:
            return unavailable(f"{self._cause} The request is not sent again, because {obstacle}.")
        return unavailable(none_ready(self.turn.deployment))


def _describe(error: Exception) -> str:
    if isinstance(error, ServerError):
        return error.message
    if isinstance(error, msgspec.DecodeError):
        return f"Its answer is not valid: {presentable(str(error))}"
    return "It stopped answering." if isinstance(error, TimeoutError) else "Its connection was lost."
