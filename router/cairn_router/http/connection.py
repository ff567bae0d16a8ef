"""A client's connection: its requests are parsed as they come, and one task serves them in turn."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import cast
from urllib.parse import unquote

import httptools
import msgspec

from cairn_router.errors import ApiError
from cairn_router.http.exchange import Exchange, Outlet
from cairn_worker.http_parts import Bell, head

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], Awaitable[None]]
"""It is cancelled if its client leaves."""

_MOST_HEAD_BYTES = 2**20
"""Well over what one read brings, since a read is counted whole. llhttp itself has no limit."""
_LINGER_S = 5


class Connection(asyncio.Protocol):
    """The methods named `on_` are the parser's."""

    task: asyncio.Task[None]
    _outlet: Outlet

    def __init__(self, handle: Handler, connections: set["Connection"]) -> None:
        self.idle_since: float | None = time.monotonic()
        self._handle, self._connections = handle, connections
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        """None once no more is to be read."""
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # Which is then ignored.
        self._target = b""
        self._headers: dict[str, str] = {}
        self._held_bytes = 0
        """Since the parser last passed anything on. A chunked body's trailers count too."""
        self._newest: Exchange | None = None
        self._unanswered: deque[Exchange] = deque()
        self._arrival = Bell()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._outlet = Outlet(cast(asyncio.Transport, transport))
        self.task = asyncio.create_task(self._serve())
        self.task.add_done_callback(self._close)
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._parser = None
        self.task.cancel()
        # Only now, so that a drain also waits for what is written and not yet sent.
        self.task.add_done_callback(lambda _: self._connections.discard(self))

    def pause_writing(self) -> None:
        self._outlet.congestion = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        congestion, self._outlet.congestion = self._outlet.congestion, None
        if congestion and not congestion.done():
            congestion.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._held_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self._pass_over_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(ApiError(400, f"The request is not valid HTTP: {error.__context__ or error}."))
        if self._parser and self._held_bytes > _MOST_HEAD_BYTES:
            self._refuse(ApiError(431, f"The URL and headers are over the limit of {_MOST_HEAD_BYTES // 2**20} MiB."))

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.rstrip(b" \t").decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser
        parser, url = self._parser, httptools.parse_url(self._target)
        method, path = parser.get_method().decode(), unquote((url.path or b"/").decode(errors="replace"))
        modern = parser.get_http_version() == "1.1"
        self._newest = Exchange(method, path, url.query or b"", self._headers, self._outlet, takes_chunks=modern)
        self._newest.keep_alive = modern and parser.should_keep_alive() and not parser.should_upgrade()
        self._target, self._headers, self._held_bytes = b"", {}, 0
        self.idle_since = None
        if self._unanswered:  # However many a client sends ahead, only one read's worth is held.
            self._outlet.transport.pause_reading()
        self._unanswered.append(self._newest)
        self._arrival.ring()

    def on_body(self, data: bytes) -> None:
        assert self._newest
        self._held_bytes = 0
        self._newest.upload.add(data)

    def on_message_complete(self) -> None:
        assert self._newest
        if not (self._parser and self._parser.should_upgrade()):
            self._newest.upload.end()
        self._headers.clear()  # Of trailers, which would otherwise go to the next request.

    def _pass_over_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request. llhttp then stops, so another parser reads the body."""
        assert self._newest
        named = self._newest.headers
        framing = {name: named[name] for name in named.keys() & {"content-length", "transfer-encoding"}}
        callbacks = SimpleNamespace(on_body=self.on_body, on_message_complete=self.on_message_complete)
        self._parser = httptools.HttpRequestParser(callbacks)
        self.data_received(head("POST / HTTP/1.1\r\nconnection: close", framing) + rest)

    async def _serve(self) -> None:
        while True:
            while not self._unanswered:
                await self._arrival.wait()
            await self._handle(exchange := self._unanswered[0])
            self._unanswered.popleft().upload.discard()
            if not (exchange.finished and exchange.keep_alive):
                break
            if self._outlet.congestion:
                await self._outlet.congestion
            if not self._unanswered:
                self.idle_since = time.monotonic()
            if len(self._unanswered) <= 1:
                self._outlet.transport.resume_reading()
        if not exchange.upload.arrived:
            self._close_gently()
            await asyncio.Event().wait()

    def _close_gently(self) -> None:
        """Closing at once would reset the connection, and a client that is still sending would never read why."""
        self._parser = None
        with suppress(OSError, RuntimeError):  # It has just gone.
            self._outlet.transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_S, self.task.cancel)

    def _close(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("the request failed", exc_info=error)
        for exchange in self._unanswered:
            exchange.upload.discard()
        self._outlet.transport.close()

    def _refuse(self, error: ApiError) -> None:
        self._parser = None
        if self._unanswered:
            self._outlet.transport.abort()
            return
        body, refusal = msgspec.json.encode(error.body), Exchange("", "", b"", {}, self._outlet, takes_chunks=False)
        refusal.start(error.status, {"content-type": "application/json", "content-length": str(len(body))})
        refusal.write(body, last=True)
        self._close_gently()
