"""Whether an engine still computes. Its API server is another process, and answers probes all the same."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cairn_engines.child_task import child_task
from cairn_engines.client import FAILURES

_DOUBT_S = 30
# An engine may stand still for a minute to compile a kernel.
_STUCK_S = 120


class Watchdog:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._progress: object = None
        self._test: asyncio.Task[None] | None = None
        self._owed_since: float | None = None
        self._tested_at = -math.inf

    def asked(self) -> None:
        if self._owed_since is None:
            self._owed_since = self._clock()

    def computed(self) -> None:
        """It has passed a test, whatever its gauges say."""
        self._owed_since = None

    def check(self, progress: object, busy: bool, ask_engine: Callable[[], Awaitable[object]]) -> None:
        """Call it with each health probe. Raises TimeoutError while the engine is stuck."""

        async def test() -> None:
            with suppress(*FAILURES):
                await ask_engine()
                self.computed()

        self.observe(progress, busy)
        if self.wants_test():
            if self._test:
                self._test.cancel()
            self._test = child_task(test())
        if self.stuck:
            raise TimeoutError("its engine has stopped computing")

    def observe(self, progress: object, busy: bool) -> None:
        """`progress` is anything that changes whenever the engine computes."""
        if progress != self._progress:
            self._progress = progress
            self._owed_since = self._clock() if busy else None

    def wants_test(self) -> bool:
        """A request that was refused moves no gauge, so only one that must succeed can settle a doubt.

        A test can be lost, and a stuck engine gets no other request, so it is asked for again and again.
        """
        if wanted := min(self._still_s, self._clock() - self._tested_at) > _DOUBT_S:
            self._tested_at = self._clock()
        return wanted

    @property
    def stuck(self) -> bool:
        return self._still_s > _STUCK_S

    @property
    def _still_s(self) -> float:
        return 0 if self._owed_since is None else self._clock() - self._owed_since
