"""When each resource is reconciled: one pass at a time, and one more for all that happened meanwhile."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from prometheus_client import Counter, Histogram

from cairn_operator.catalog_publisher import ObjectKey
from cairn_operator.kube import ApiError

log = logging.getLogger(__name__)

_RETRY_S = 5
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_reconciles = Counter("cairn_operator_passes", "Passes over resources, by how they ended.", ["kind", "result"])
_duration = Histogram("cairn_operator_pass_seconds", "The time of a pass.", ["kind"], buckets=_SECONDS)


class WorkQueue:
    def __init__(
        self, kind: str, reconcile: Callable[[ObjectKey], Awaitable[float | None]], may_act: Callable[[], bool]
    ) -> None:
        self._reconcile, self._may_act, self._duration = reconcile, may_act, _duration.labels(kind)
        # Every series is made at once, because rate() cannot see the step from no series to 1.
        self._results = {result: _reconciles.labels(kind, result) for result in ("ok", "api_error", "failed")}
        self._tasks: set[asyncio.Task[None]] = set()
        self._due: dict[ObjectKey, asyncio.Event] = {}

    def enqueue(self, key: ObjectKey) -> None:
        if key not in self._due:
            self._due[key] = asyncio.Event()
            task = asyncio.create_task(self._run(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._due[key].set()

    async def _run(self, key: ObjectKey) -> None:
        due = self._due[key]
        while True:
            due.clear()
            # Every resource is queued again when this operator comes to lead.
            wait_s = await self._attempt(key) if self._may_act() else None
            if wait_s is None and not due.is_set():
                del self._due[key]
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await due.wait()

    async def _attempt(self, key: ObjectKey) -> float | None:
        try:
            with self._duration.time():
                wait_s, result = await self._reconcile(key), "ok"
        except ApiError as error:
            log.warning("%s: %s", key, error)
            wait_s, result = _RETRY_S, "api_error"
        except Exception:  # One resource must not stop the others.
            log.exception("%s: the pass failed", key)
            wait_s, result = _RETRY_S, "failed"
        self._results[result].inc()
        return wait_s
