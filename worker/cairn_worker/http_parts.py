"""What the two ends of an HTTP connection have in common."""

import asyncio
from collections.abc import Mapping

Congestion = asyncio.Future[None] | None
"""A writer's answer: if its reader is behind, what to wait for before writing more."""


class Bell:
    """Wakes one task, which then looks for what has changed. It costs a third of an `asyncio.Event`."""

    _waiter: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def ring(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def head(opening: str, headers: Mapping[str, str]) -> bytes:
    lines = list(map(": ".join, headers.items()))
    if not "".join(lines).isprintable():
        raise ValueError("A header has a line break, or another character that it cannot carry.")
    return "\r\n".join((opening, *lines, "\r\n")).encode()
