"""Reading server-sent events, as inference servers write them."""

from collections.abc import AsyncIterator, Callable

from cairn_worker.http_parts import Congestion
from cairn_worker.session import Response

DONE = b"[DONE]"


class Events:
    """A response's payloads, in the batches in which they arrive. A line may be of any length."""

    def __init__(self, response: Response) -> None:
        self._response = response
        self._unfinished: list[bytes] = []
        self._peeked: list[bytes] = []

    async def peek(self, count: int) -> list[bytes]:
        """Fewer, if the stream ends first."""
        while len(self._peeked) < count and (received := await self._response.read_some()):
            self._peeked += self._payloads(received)
        return self._peeked[:count]

    async def __aiter__(self) -> AsyncIterator[list[bytes]]:
        while await self.peek(1):
            payloads, self._peeked = self._peeked, []
            yield payloads

    async def feed(self, take: Callable[[list[bytes]], Congestion]) -> None:
        if self._peeked:
            take(self._peeked)
        await self._response.feed(lambda received: take(batch) if (batch := self._payloads(received)) else None)

    def _payloads(self, received: bytes) -> list[bytes]:
        if not self._unfinished and _is_one_event(received):
            return [received[6:-2]]
        *lines, rest = received.split(b"\n")
        if lines and self._unfinished:
            lines[0], self._unfinished = b"".join([*self._unfinished, lines[0]]), []
        if rest:
            self._unfinished.append(rest)
        return [line[5:].strip() for line in lines if line.startswith(b"data:")]


def _is_one_event(received: bytes) -> bool:
    """Nearly every read is, and then needs no splitting."""
    return received[:7] == b"data: {" and received[received.find(b"\n") - 1 :] == b"}\n\n"


def events(payloads: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(payloads) if payloads else b""


def event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"
