"""Server-sent events, as inference servers use them: each one's data is a JSON document, or `[DONE]`."""

import codecs
from collections.abc import AsyncIterator

import httpx2

from cairn_engines.client import MAX_BODY_BYTES, Response, TooLarge, parsable

DONE = b"[DONE]"

_MAX_STREAM_BYTES = 4 * 2**30
"""Two million tokens, each with twenty log-probabilities."""
_HEADERS = {"content-type": "text/event-stream"}
_UNSENT_REQUEST = httpx2.Request("GET", "/")
"""httpx2 only parses here, but wants a request to name in its errors."""


class Events:
    """A response's payloads, each on one line. Events with no data are left out."""

    def __init__(self, response: Response, max_event_bytes: int = MAX_BODY_BYTES) -> None:
        self._payloads = _payloads(response, max_event_bytes)
        self._peeked: list[bytes] = []

    async def peek(self, count: int) -> list[bytes]:
        """Fewer, if the stream ends first."""
        while len(self._peeked) < count and (payload := await anext(self._payloads, None)):
            self._peeked.append(payload)
        return self._peeked[:count]

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._from_peeked() if self._peeked else self._payloads

    async def _from_peeked(self) -> AsyncIterator[bytes]:
        while self._peeked:
            yield self._peeked.pop(0)
        async for payload in self._payloads:
            yield payload


async def _payloads(response: Response, max_event_bytes: int) -> AsyncIterator[bytes]:
    try:
        async for received in httpx2.EventSource(_Text(response), max_event_size=max_event_bytes):
            if data := received.data.strip():
                yield parsable(data.replace("\n", " ").encode())
    except httpx2.SSEError as error:
        raise TooLarge("An event of its stream", max_event_bytes) from error


class _Text(httpx2.Response):
    """Hands the parser its text directly. httpx2's own way passes each chunk through four more generators."""

    def __init__(self, response: Response) -> None:
        super().__init__(200, headers=_HEADERS, request=_UNSENT_REQUEST)
        self._source = response

    async def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        async for block in self._source.blocks(_MAX_STREAM_BYTES):
            yield decode(block)


def events(payloads: list[bytes]) -> bytes:
    return b"".join(map(event, payloads))


def event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"
