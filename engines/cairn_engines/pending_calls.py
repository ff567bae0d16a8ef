"""Waiting on a server for as long as it lives. No fixed limit would suit both a long prefill and a frozen process."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from cairn_engines.client import Unreachable

HUNG_S = 10
"""A server that gives no sign of life for this long is taken for hung."""


class PendingCalls:
    """The open calls to one server, which can all be timed out at once."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()

    def __len__(self) -> int:
        return len(self._open)

    @asynccontextmanager
    async def unless_hung(self) -> AsyncIterator[Callable[[], None]]:
        """Raises TimeoutError after `give_up`, unless the function that it yields has been called."""
        async with asyncio.timeout(None) as timeout:
            self._open.add(timeout)
            try:
                yield lambda: self._open.discard(timeout)
            finally:
                self._open.discard(timeout)

    def give_up(self) -> None:
        while self._open:
            self._open.pop().reschedule(0)


def is_silence(error: BaseException) -> bool:
    """A refused connection is an answer: a server that is stopping refuses new ones while it finishes its streams."""
    return not error.refused if isinstance(error, Unreachable) else isinstance(error, TimeoutError)
