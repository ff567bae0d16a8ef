"""One HTTP request and its response, over ASGI."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from tempfile import SpooledTemporaryFile

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.protocol.validation import MAX_BODY_BYTES, ReserveBytes

STALL_S = 30
MIN_BYTES_PER_S = 4096
"""The lowest average speed after the first `STALL_S`, so that a trickle cannot hold a connection for ever."""
LINGER_S = 5
"""Closing on a client that is still sending resets the connection, and it would never read why it was refused."""
BYTES_PER_HEADER = 128
"""What Python needs for one, beside its text."""

_MAX_IN_MEMORY_BYTES = 2 * 2**20
_LARGE_WRITE_BYTES = 2**16


class Upload:
    """A request's body. A large one is spooled to disk, so that many at once do not fill the memory."""

    def __init__(self, receive: Receive, headers: Mapping[str, str]) -> None:
        self._receive, self._declared_bytes = receive, int(headers.get("content-length", 0))
        self.complete = False

    async def read(self, reserve: ReserveBytes) -> bytes:
        _check_size(self._declared_bytes)
        clock = asyncio.get_running_loop().time
        started_at = clock()
        try:
            with SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES) as spool:
                while not self.complete:
                    async with asyncio.timeout_at(min(clock(), started_at + spool.tell() / MIN_BYTES_PER_S) + STALL_S):
                        reserve(spool.write(await self._next_block()))
                    _check_size(spool.tell())
                spool.seek(0)
                return spool.read()
        except TimeoutError as error:
            cause = f"The body stalled for {STALL_S} s, or came at under {MIN_BYTES_PER_S // 1024} KiB a second."
            raise ApiError(408, cause) from error
        except OSError as error:
            raise unavailable(f"The router could not keep this large body on its disk: {error.strerror}.") from error

    async def discard(self) -> None:
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(LINGER_S):
                while not self.complete:
                    await self._next_block()

    async def _next_block(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.complete = not message["more_body"]
        return bytes(message["body"])


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")


def head_bytes(scope: Scope) -> int:
    """The memory of a request's URL and headers, as bytes and as text. It outlasts a connection that closes."""
    headers = sum(len(name) + len(value) + BYTES_PER_HEADER for name, value in scope["headers"])
    return 2 * (len(scope["path"]) + len(scope["query_string"]) + headers)


async def write_and_drain(send: Send, data: bytes) -> None:
    """uvicorn waits for a client that is behind only before it writes."""
    for body in (data, b""):
        await send({"type": "http.response.body", "body": body, "more_body": True})


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.path: str = scope["path"]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.head_bytes = head_bytes(scope)
        self.upload = Upload(receive, self.headers)
        self.on_unread: Callable[[int], None] = lambda size: None
        """Takes a large write's bytes, and takes them back once the client has caught up."""

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        named = {**headers, **({} if self.upload.complete else {"connection": "close"})}
        encoded = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes, *, last: bool) -> None:
        if last and not self.upload.complete:
            await self.write(data, last=False)
            await self.upload.discard()
            data = b""
        elif len(data) > _LARGE_WRITE_BYTES:
            await self._write_large(data)
            data = b""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _write_large(self, data: bytes) -> None:
        self.on_unread(len(data))
        try:
            await write_and_drain(self._send, data)
        finally:
            self.on_unread(-len(data))

    async def wait_closed(self) -> None:
        await self._receive()  # After the body, the only message is the end of the connection or of the response.
