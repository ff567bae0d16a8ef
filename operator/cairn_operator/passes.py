"""When each ModelDeployment is reconciled: one pass at a time, and one more for all that happened meanwhile."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cairn_operator.directory import Key
from cairn_operator.kube import ApiError

log = logging.getLogger(__name__)

_RETRY_S = 5


class Passes:
    def __init__(self, reconcile: Callable[[Key], Awaitable[float | None]]) -> None:
        self._reconcile = reconcile
        self._followers: set[asyncio.Task[None]] = set()
        self._due: dict[Key, asyncio.Event] = {}

    def call_for(self, key: Key) -> None:
        if key not in self._due:
            self._due[key] = asyncio.Event()
            follower = asyncio.create_task(self._follow(key))
            self._followers.add(follower)
            follower.add_done_callback(self._followers.discard)
        self._due[key].set()

    async def _follow(self, key: Key) -> None:
        due = self._due[key]
        while True:
            due.clear()
            wait_s = await self._attempt(key)
            if wait_s is None and not due.is_set():
                del self._due[key]
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await due.wait()

    async def _attempt(self, key: Key) -> float | None:
        try:
            return await self._reconcile(key)
        except ApiError as error:
            log.warning("%s: %s", key, error)
        except Exception:  # One resource must not stop the others.
            log.exception("%s: the pass failed", key)
        return _RETRY_S
