"""How many workers a pool should have, from what has been needed of it lately. Pure."""

import math
from collections import deque
from statistics import fmean

_FULL = 0.85
"""The share of a worker that it aims to use."""
_MIN_SMOOTHING_S, _TREND_S = 30, 600
# A pool shrinks once it has been too large for this long, or for twice as long as a worker takes to start.
_MIN_PATIENCE_S = 300
MAX_START_S = 1800
POLL_S = 2
"""How often it is updated."""


class Autoscaler:
    def __init__(self, size: int, now: float) -> None:
        self.size = size
        self._needs: deque[tuple[float, float]] = deque()
        # What was needed before this operator led is not known, so the size that it finds counts as wanted now.
        self._wanted = deque([(now, size)])
        self._sizes = deque([(now, size)])

    def update(self, now: float, need: float, min_size: int, max_size: int, start_s: float) -> int:
        """`need` is in full workers, and `start_s` is how long one takes to become ready."""
        start_s = min(start_s, MAX_START_S)
        self._needs.append((now, need))
        while self._needs[0][0] <= now - 2 * _TREND_S:
            self._needs.popleft()
        wanted = math.ceil(self._forecast(now, start_s) / _FULL)
        if wanted > self.size:
            # A queue grows until new workers are there, so a pool at most doubles in the time that one takes to start.
            wanted = min(wanted, 2 * max(1, self._size_before(now - start_s)))
            wanted = max(wanted, self.size)
        self._wanted.append((now, wanted))
        while self._wanted[0][0] < now - max(_MIN_PATIENCE_S, 2 * start_s):
            self._wanted.popleft()
        size = min(max_size, max(min_size, wanted, min(self.size, max(count for _, count in self._wanted))))
        if size != self.size:
            self._sizes.append((now, size))
        self.size = size
        return size

    def _size_before(self, time: float) -> int:
        while len(self._sizes) > 1 and self._sizes[1][0] <= time:
            self._sizes.popleft()
        return self._sizes[0][1]

    def _forecast(self, now: float, start_s: float) -> float:
        """The need when a worker that is asked for now would be ready. It is never below the present one."""
        # A short burst is over before a worker could start.
        lately = fmean(need for at, need in self._needs if at > now - max(_MIN_SMOOTHING_S, start_s / 2))
        newer = [need for at, need in self._needs if at > now - _TREND_S]
        older = [need for at, need in self._needs if at <= now - _TREND_S]
        rise_per_s = (fmean(newer) - fmean(older)) / _TREND_S if older else 0
        return lately + max(0, rise_per_s) * start_s
