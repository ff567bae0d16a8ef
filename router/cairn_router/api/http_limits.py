"""What uvicorn's HTTP protocol lacks: limits on connections and on a request's head, and errors in JSON."""

import asyncio
import resource
import sys
from functools import cache
from typing import Any, ClassVar

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from cairn_router.api.exchange import BYTES_PER_HEADER, LINGER_S
from cairn_router.protocol.errors import ApiError, unavailable

MAX_HEAD_BYTES = 2**20
# Any caller can send a head, so what each has beyond the first size comes out of the second, which all share.
_USUAL_HEAD_BYTES, _LONG_HEADS_BYTES = 32 * 2**10, 64 * 2**20
HEAD_TIMEOUT_S = 30
MAX_PIPELINED = 64
"""Requests that are sent ahead of their turn. uvicorn would keep any number."""
_MAX_FILES = 10_240 if sys.platform == "darwin" else 2**18


@cache
def max_connections() -> int:
    """Each may need two more files, for a pair of workers. Without those, the workers would seem to be down."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = _MAX_FILES if most == resource.RLIM_INFINITY else min(most, _MAX_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, most))  # Many systems start a process with 1,024.
    return files // 4


class BoundedProtocol(HttpToolsProtocol):
    _held_bytes = 0
    """The bytes read since the parser last passed anything on. A chunked body's trailers count too."""
    _heads_bytes = 0
    """The memory of the parsed heads that uvicorn keeps: the last one, and any before it that has no answer yet."""
    _excess_bytes = 0
    _all_excess_bytes: ClassVar[int] = 0
    _in_head = False
    _refused = False
    _running: RequestResponseCycle | None = None
    """The request that is being answered. With pipelining, it is not the newest."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(self.timeout_keep_alive)
        if len(self.connections) > max_connections():
            self._refuse(unavailable(f"This router has {max_connections():,} connections, and takes no more."))
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        self._hold_excess(0)
        self.cycle = self._running or self.cycle  # The one that uvicorn tells of the loss.
        super().connection_lost(exc)
        # A request that still waits keeps this object, and only its own head is counted against its team.
        self.pipeline.clear()
        self.headers, self.url, self.scope = [], b"", None  # type: ignore[assignment]
        if self.cycle:
            self.cycle.body = bytearray()

    def data_received(self, data: bytes) -> None:
        """Unlike uvicorn's, it leaves the idle timer running: only a whole head stops that."""
        if self._refused:
            return
        self._held_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            self._decline_upgrade(data[offer.args[0] :])
        except httptools.HttpParserError as error:
            self._refuse(ApiError(400, f"The request is not valid HTTP: {error.__context__ or error}."))
        if self._held_bytes > MAX_HEAD_BYTES and not self._refused:
            self._refuse(ApiError(431, f"The URL and headers are over the limit of {MAX_HEAD_BYTES // 2**20} MiB."))
        if not self._hold_excess(max(0, self._heads_bytes + self._held_bytes - _USUAL_HEAD_BYTES)):
            self._refuse(unavailable(f"This router has too many heads of over {_USUAL_HEAD_BYTES // 2**10} KiB."))
            self.transport.close()
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        if not self._answering:
            self._heads_bytes = 0
            self._close_in(HEAD_TIMEOUT_S)

    def on_header(self, name: bytes, value: bytes) -> None:
        # uvicorn would add a chunked body's trailers to the headers. FastAPI would parse cookies, which no route
        # uses, before the key is checked, and before Python 3.11.10 in quadratic time.
        if self._in_head and name.lower() != b"cookie":
            self._heads_bytes += len(name) + len(value) + BYTES_PER_HEADER
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._heads_bytes += len(self.url)
        self._held_bytes, self._in_head = 0, False
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        if self.cycle is not self._running:  # It is pipelined, so no team's budget counts it yet.
            self._heads_bytes += len(body)
        super().on_body(body)

    def timeout_keep_alive_handler(self) -> None:
        if self._in_head and not self._refused:
            self._refuse(ApiError(408, f"The request's headers did not arrive within {HEAD_TIMEOUT_S} s."))
        else:
            super().timeout_keep_alive_handler()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _hold_excess(self, size: int) -> bool:
        """False if it has grown beyond what is left."""
        growth, self._excess_bytes = size - self._excess_bytes, size
        BoundedProtocol._all_excess_bytes += growth
        return growth <= 0 or self._refused or self._all_excess_bytes <= _LONG_HEADS_BYTES

    def _close_in(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting a request that `_decline_upgrade` will start."""
        return True

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body. So parse it again."""
        if self.scope["method"] == "CONNECT" or self._answering:
            self._refuse(ApiError(400, "The router is not a proxy, and switches to no other protocol."))
            return
        lines = [b"%b %b HTTP/1.1" % (self.scope["method"].encode(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ApiError) -> None:
        self._refused = True
        if self._answering or self.transport.is_closing():
            self.transport.abort()
            return
        body = msgspec.json.encode(error.body)
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[error.status] + head + body)
        self._close_in(LINGER_S)
