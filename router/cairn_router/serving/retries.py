"""Whether a turn that failed on a worker is tried on another, and what its failures count against."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Protocol

from cairn_engines.client import FAILURES, ServerError, Unreachable
from cairn_router.fleet.fleet import none_ready
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError, raise_if_client_error, unavailable, worker_busy
from cairn_router.serving.reply_stream import ReplyStream
from cairn_router.telemetry.request_log import RequestLog
from cairn_store.catalog import Deployment

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3


class _Attempt(Protocol):
    @property
    def culprit(self) -> Worker: ...

    @property
    def workers(self) -> list[Worker]: ...


class Retries:
    def __init__(
        self, deployment: Deployment, client: ReplyStream, log: RequestLog, unfit: Iterable[Worker] = ()
    ) -> None:
        self._client, self._log = client, log
        self._culprits: list[Worker] = []
        self.failed = list(unfit)
        """Those not to try: the unfit, the culprits, and the halves of pairs that they leave with no other half."""
        self._busy: dict[Worker, ApiError] = {}
        self._cause = none_ready(deployment)

    @asynccontextmanager
    async def on_failure_of(self, attempt: _Attempt) -> AsyncIterator[None]:
        """Swallows the worker's failure if another worker may be tried. Otherwise raises the client's error."""
        try:
            yield
        except FAILURES as error:
            self._note_failure(attempt.culprit, error)
        else:
            self._note_success(attempt.workers)

    def _note_failure(self, worker: Worker, error: Exception) -> None:
        raise_if_client_error(error)
        logger.warning("the request failed on %s: %r", worker.name, error)
        self._culprits.append(worker)
        self._log.failed_revisions.add(worker.entry.revision)
        self.failed.append(worker)
        if not any(other.ready and other not in self.failed for one in worker.partners[:1] for other in one.partners):
            self.failed += worker.partners
        self._cause = f"The worker {worker.name} failed. {_describe(error)}"
        if isinstance(error, Unreachable):
            worker.mark_down(error)
        if refusal := worker_busy(error):
            self._busy[worker] = refusal
        elif self._client.committed:
            worker.count_failure()
        if self._client.committed or len(self._culprits) == MAX_ATTEMPTS:
            raise self.last_error()

    def _note_success(self, workers: list[Worker]) -> None:
        """Only now is it known that the request was not to blame for its failures."""
        self._log.served_by = workers[0].entry.revision
        for worker in workers:
            worker.health.served()
        for failed in set(self._culprits) - self._busy.keys():
            failed.count_failure()

    def last_error(self) -> ApiError:
        if self._busy and not self._client.committed:
            return min(self._busy.values(), key=attrgetter("retry_after_s"))
        return unavailable(self._cause)


def _describe(error: Exception) -> str:
    if isinstance(error, ServerError):
        return error.message
    return "It stopped answering." if isinstance(error, TimeoutError) else "Its connection was lost."
