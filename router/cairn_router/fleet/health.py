"""Two faults that leave a worker's port open: it hangs, or it fails requests that other workers can serve."""

import math
import time
from collections.abc import Callable

from cairn_engines.pending_calls import HUNG_S, PendingCalls

_MAX_FAILURES = 3
_FIRST_EJECTION_S, _MAX_EJECTION_S = 5, 120


class Health:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.pending = PendingCalls()
        """This router's open calls to the worker."""
        self._heard_at = clock()
        self._failures = 0
        self._ejected_until = -math.inf
        self._ejection_s = _FIRST_EJECTION_S

    @property
    def ejected(self) -> bool:
        return self._clock() < self._ejected_until

    @property
    def hung(self) -> bool:
        return self._clock() - self._heard_at >= HUNG_S

    def heard(self) -> None:
        """Output counts too, so a worker that is too busy for a probe keeps its streams."""
        self._heard_at = self._clock()

    def unheard(self) -> None:
        if self.hung:
            self.pending.give_up()

    def served(self) -> None:
        self._failures, self._ejected_until, self._ejection_s = 0, -math.inf, _FIRST_EJECTION_S

    def count_failure(self) -> bool:
        """True if it has now failed often enough to be ejected. Once back, its first failure is enough."""
        self._failures += 1
        return self._failures >= _MAX_FAILURES and not self.ejected

    def eject(self) -> int:
        """Returns how many seconds the ejection lasts, which doubles each time."""
        seconds, self._ejection_s = self._ejection_s, min(2 * self._ejection_s, _MAX_EJECTION_S)
        self._ejected_until = self._clock() + seconds
        return seconds
