"""What a router has just written to Redis, and for a short while need not read back."""

from collections import OrderedDict
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Fleeting(Generic[_Value]):
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[float, _Value]] = OrderedDict()

    def put(self, key: str, value: _Value, now: float, seconds: float) -> None:
        while self._entries and next(iter(self._entries.values()))[0] < now:
            self._entries.popitem(last=False)
        self._entries.pop(key, None)
        self._entries[key] = now + seconds, value

    def take(self, key: str, now: float) -> _Value | None:
        """Each is given once."""
        until, value = self._entries.pop(key, (now, None))
        return value if now < until else None
