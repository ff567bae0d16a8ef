"""Refusing new requests while the router's own core is full, so that those under way still end in time.

Otherwise each would take ever longer, until Redis and the workers seemed to have stopped answering.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_S = 0.01
# A request takes some thirty rounds of the event loop, so this is about a second of delay.
MAX_LAG_S = 0.03
# One large body, or a burst that is soon served, is no overload.
_MIN_LATE_TICKS, _MIN_LATE_S = 3, 0.3
# Refusals end the lag, though not the flood. So shedding goes on until a period with hardly any.
_PERIOD_S, _HARDLY_ANY = 1, 0.1
MIN_OPEN = 32
"""With fewer open requests, none is refused."""
# Work is counted in chunks of a stream. This many take as long as a request, and one as long as this much of a body.
_REQUEST_CHUNKS, _CHUNK_BYTES = 20, 8192


class LoadShedder:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open = 0
        self._work = defaultdict[str, float](float)
        """By team. It halves in each period."""
        self._due_at = self._on_time_at = self._period_ends_at = clock()
        self._late_ticks = 0
        self._is_shedding = False
        self._refused: Counter[bool] = Counter()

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
        is_behind = self._late_ticks >= _MIN_LATE_TICKS and now > self._on_time_at + _MIN_LATE_S
        if now > self._period_ends_at or (is_behind and not self._is_shedding):
            self._is_shedding = is_behind or self._refused[True] > _HARDLY_ANY * self._refused.total()
            self._period_ends_at, self._refused = now + _PERIOD_S, Counter()
            self._work = defaultdict(float, {team: work / 2 for team, work in self._work.items() if work > 1})

    def refuses(self, team: str) -> bool:
        """Only a team that has lately made at least half as much work as the busiest."""
        if not self._is_shedding:
            return False
        is_late = bool(self._late_ticks) or self._clock() > self._due_at + MAX_LAG_S
        refuses = is_late and self._open >= MIN_OPEN and 2 * self._work[team] > max(self._work.values())
        self._refused[refuses] += 1
        return refuses

    @contextmanager
    def request_of(self, team: str) -> Iterator[Callable[[int], None]]:
        """Yields what to call with the size of each piece that is read or written."""

        def note(size: int) -> None:
            self._work[team] += 1 + size / _CHUNK_BYTES

        self._open += 1
        self._work[team] += _REQUEST_CHUNKS
        try:
            yield note
        finally:
            self._open -= 1
