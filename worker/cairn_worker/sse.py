"""Reading server-sent events, as inference servers write them."""

from collections.abc import AsyncIterator

import aiohttp

DONE = b"[DONE]"


async def data_lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """The events' payloads, in the batches in which they arrive. A line may be of any length."""
    unfinished: list[bytes] = []
    while received := await response.content.readany():
        *lines, rest = received.split(b"\n")
        if lines and unfinished:
            lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
        if rest:
            unfinished.append(rest)
        if payloads := [line[5:].strip() for line in lines if line.startswith(b"data:")]:
            yield payloads


def event(payload: bytes) -> bytes:
    return b"data: " + payload + b"\n\n"
