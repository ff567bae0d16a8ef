"""Refusing new requests while the router's own core is full, so that those under way still end in time.

Otherwise each would take ever longer, until Redis and the workers seemed to have stopped answering.
"""

import asyncio
import time
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_TICK_S = 0.01
# A request takes some thirty rounds of the event loop, so this is about a second of delay.
MAX_LAG_S = 0.03
# One large body, or a burst that is soon served, is no overload.
_MIN_LATE_TICKS, _MIN_LATE_S = 3, 0.3
# Refusals end the lag, though not the flood. So shedding goes on until a period with hardly any.
_PERIOD_S, _HARDLY_ANY = 1, 0.1
MIN_OPEN = 32
"""With fewer open requests, none is refused."""
# Longer than it takes shedding to begin. Otherwise a flood would wait, where it should be refused.
_MAX_STALL_S = 0.5


class LoadShedder:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open = 0
        self._work_s = defaultdict[str, float](float)
        """How long each team's requests have had the event loop. It halves in each period."""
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
            halved = {team: work_s / 2 for team, work_s in self._work_s.items() if work_s > _TICK_S}
            self._work_s = defaultdict(float, halved)

    def refuses(self, team: str) -> bool:
        """Only a team that has lately made at least half as much work as the busiest."""
        if not self._is_shedding:
            return False
        is_late = bool(self._late_ticks) or self._clock() > self._due_at + MAX_LAG_S
        refuses = is_late and self._open >= MIN_OPEN and 2 * self._work_s[team] > max(self._work_s.values())
        self._refused[refuses] += 1
        return refuses

    async def let_others_run(self, team: str) -> None:
        """Before a step that may be long, such as parsing a body. A team could have many of those come due at once.

        It waits for a tick that is on time or, since streams alone can keep all ticks late, for the next period.
        """
        while self._work_s[team] > _MAX_STALL_S:
            if self._clock() < max(self._on_time_at, self._period_ends_at - _PERIOD_S) + _MAX_STALL_S:
                return
            await asyncio.sleep(_TICK_S)

    @types.coroutine
    def run(self, team: str, request: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
        """Awaits a team's request, and times each of its steps."""
        step: Callable[[Any], Any] = request.send
        given: Any = None
        self._open += 1
        try:
            while True:
                started_at = self._clock()
                try:
                    awaited = step(given)
                except StopIteration:
                    return
                finally:
                    self._work_s[team] += self._clock() - started_at
                try:
                    step, given = request.send, (yield awaited)
                except BaseException as error:
                    step, given = request.throw, error
        finally:
            self._open -= 1
            given = None  # An error's traceback has this frame, and the cycle would keep the request's body.
