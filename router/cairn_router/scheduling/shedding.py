"""Refusing new requests while the router's own core is full, so that those under way still end in time.

Otherwise each would take ever longer, until Redis and the workers seemed to have stopped answering.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_S = 0.02
# A request takes some twenty rounds of the event loop, so this is about a second of delay.
MAX_LAG_S = 0.05
# One large body, or a burst that is soon served, is no overload.
_MIN_LATE_TICKS, _MIN_LATE_S = 3, 0.5
# Refusals end the lag at once, though not the flood.
_WARY_S = 2
MIN_SHARE = 32
"""A team with fewer open requests is never refused."""


class LoadShedder:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open: Counter[str] = Counter()
        self._due_at = self._on_time_at = clock()
        self._late_ticks = 0
        self._wary_until = -math.inf

    async def watch(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(_TICK_S)

    def tick(self) -> None:
        now = self._clock()
        if now > self._due_at + MAX_LAG_S:
            self._late_ticks += 1
        else:
            self._late_ticks, self._on_time_at = 0, now
        self._due_at = now + _TICK_S
        if self._late_ticks >= _MIN_LATE_TICKS and now > self._on_time_at + _MIN_LATE_S:
            self._wary_until = now + _WARY_S

    def refuses(self, team: str) -> bool:
        """Only a team that has its equal share of the open requests, or more."""
        now, own = self._clock(), self._open[team]
        if now > self._wary_until or own < MIN_SHARE or own * len(self._open) < self._open.total():
            return False
        if is_late := bool(self._late_ticks) or now > self._due_at + MAX_LAG_S:
            self._wary_until = now + _WARY_S
        return is_late

    @contextmanager
    def request_of(self, team: str) -> Iterator[None]:
        self._open[team] += 1
        try:
            yield
        finally:
            self._open[team] -= 1
            if not self._open[team]:
                del self._open[team]
