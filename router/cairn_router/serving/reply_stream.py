"""The client's side of a request, in its dialect. It outlives an attempt on a worker."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol

import msgspec

from cairn_engines.interruption import interrupted_if
from cairn_prompt import Json
from cairn_router.protocol.dialects import dialect_for
from cairn_router.protocol.errors import ApiError

KEEP_ALIVE_AFTER_S = 14
"""So that no stream is silent for 15 s, even from a busy router."""

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def new_request_id() -> str:
    return "req_" + os.urandom(10).hex()


class ClientLeft(Exception):
    pass


class Transport(Protocol):
    async def start(self, status: int, headers: Mapping[str, str]) -> None: ...

    async def write(self, data: bytes, *, last: bool) -> None:
        """Waits while the client is behind, which in turn holds the worker back."""

    async def wait_closed(self) -> None: ...


class ReplyStream:
    def __init__(self, transport: Transport, path: str, headers: Mapping[str, str]) -> None:
        self._transport = transport
        self.request_id = new_request_id()
        self.dialect = dialect_for(path, headers, self.request_id)
        """Replies and errors are given here in the chat form, and go out in this."""
        self.more_headers: Callable[[], Mapping[str, str]] = dict
        """Asked when the response starts."""
        self.before_end: Callable[[], Awaitable[None]] | None = None
        """Awaited once a whole reply is translated, and before its end goes out."""
        self.started = False
        self.committed = False
        """The client has had part of a reply, so no other worker can give it one."""
        self._finished = False
        self._written_at = time.monotonic()

    @asynccontextmanager
    async def until_client_leaves(self, *, stream: bool) -> AsyncIterator[None]:
        """Keeps a stream alive. If the client leaves, cancels the block and raises ClientLeft."""
        keeping_alive = asyncio.create_task(self._keep_alive()) if stream else None
        try:
            async with interrupted_if(self._leaves_early, ClientLeft):
                yield
        finally:
            if keeping_alive:
                keeping_alive.cancel()

    async def send_events(self, payloads: list[bytes]) -> None:
        self.committed = True
        await self._stream(self.dialect.events(payloads), last=False)

    async def end_events(self, payloads: list[bytes]) -> None:
        self.committed = True
        events = self.dialect.last_events(payloads)
        if self.before_end:
            self._written_at = time.monotonic()  # So that no keep-alive overtakes these events.
            await self.before_end()
        await self._stream(events, last=True)

    async def send_reply(self, reply: Json) -> None:
        document = self.dialect.whole(reply)
        if self.before_end:
            await self.before_end()
        await self.send_json(200, document)

    async def send_json(self, status: int, document: object, headers: Mapping[str, str] = {}) -> None:
        body = msgspec.json.encode(document)
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body)), **headers})
        self._finished = True
        await self._write(body, last=True)

    async def send_error(self, error: ApiError) -> None:
        if self._finished:
            return
        if self.started or self.dialect.wants_as_event(error):
            await self._stream(self.dialect.error_events(error), last=True)
        else:
            await self.send_json(error.status, self.dialect.error_body(error), error.headers)

    async def _leaves_early(self) -> bool:
        await self._transport.wait_closed()
        return not self._finished

    async def _keep_alive(self) -> None:
        while not self._finished:
            if (wait_s := self._written_at + KEEP_ALIVE_AFTER_S - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
                continue
            if not self.started:
                # A retry would make the others untrue.
                lost = {name: value for name, value in self.more_headers().items() if name == "x-cairn-reasoning-lost"}
                self.more_headers = lost.copy
            self._written_at = time.monotonic()
            await self._stream(self.dialect.keep_alive(), last=False)

    async def _stream(self, events: bytes, *, last: bool) -> None:
        self._finished = last
        if not self.started:
            await self._start(200, _STREAM_HEADERS)
        if events or last:
            await self._write(events, last=last)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        named = {**headers, "x-request-id": self.request_id, **self.dialect.headers, **self.more_headers()}
        await self._transport.start(status, named)

    async def _write(self, data: bytes, *, last: bool) -> None:
        await self._transport.write(data, last=last)
        self._written_at = time.monotonic()
