"""Reading server-sent events, as inference servers write them."""

from collections.abc import AsyncIterator

import aiohttp

DONE = b"[DONE]"


async def data_lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """The events' payloads, in the batches in which they arrive. A line may be of any length."""
    rest = b""
    async for received in response.content.iter_any():
        *lines, rest = (rest + received).split(b"\n")
        if payloads := [line[5:].strip() for line in lines if line.startswith(b"data:")]:
            yield payloads


def event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"
