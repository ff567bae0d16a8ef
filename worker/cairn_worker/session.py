"""HTTP/1.1 connections to inference servers, parsed by llhttp. aiohttp's client cost a router a fifth of its time.

There is only what such calls need: no redirects, cookies, proxies or compression.
"""

import asyncio
import errno
import ssl
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple, Self, cast

import httptools
from yarl import URL

from cairn_worker.http_parts import Bell, Congestion, head

_CONNECT_S = 5
# Idle connections are dropped well before the 5 s after which many servers drop them.
_IDLE_S, _SWEEP_S = 1.5, 0.5
_MOST_UNREAD_BYTES = 2**17

_tls = cache(ssl.create_default_context)


class ConnectionFailed(Exception):
    pass


class Unreachable(ConnectionFailed):
    def __init__(self, place: str, error: OSError) -> None:
        super().__init__(f"Cannot connect to {place}: {error}")
        # The errors of a name with several addresses come joined, as text.
        self.refused = f"[Errno {errno.ECONNREFUSED}]" in str(error)


class Response:
    """Leaving its context before its end closes the connection, which tells the server to stop."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        """By their names in lower case."""
        self.unread: list[bytes] = []
        self.ended = False
        self._transport, self._news = transport, Bell()
        self._take: Callable[[bytes], Congestion] | None = None
        self.error: Exception | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.ended:
            self.fail(ConnectionFailed("The response was closed."))

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "application/octet-stream").partition(";")[0].strip().lower()

    async def read_some(self) -> bytes:
        """All that has come, or nothing at the end."""
        while not self.unread and not self.ended:
            await self.more()
        return self._pop()

    async def read(self) -> bytes:
        parts = [self._pop()]
        while not self.ended or self.unread:
            parts.append(await self.read_some())
        return b"".join(parts)

    async def feed(self, take: Callable[[bytes], Congestion]) -> None:
        """Calls `take` straight from the socket, since waking a task for each chunk would cost half as much again."""
        self._take = take
        try:
            self.received()
            while not self.ended:
                await self.more()
        finally:
            self._take = None
        if self.error:
            raise self.error

    def more(self) -> asyncio.Future[None]:
        """Done once something has happened. Raises if nothing can."""
        if self.error:
            raise self.error
        self._resume()
        return self._news.wait()

    def received(self) -> None:
        """Its connection calls this after each read."""
        if self._take and self.unread:
            self._hand_on(self._take)
        elif not self.ended and sum(map(len, self.unread)) > _MOST_UNREAD_BYTES:
            self._transport.pause_reading()
        if self.ended or not self._take:
            self._news.ring()

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self._transport.abort()
        self.error = self.error or error
        self._news.ring()

    def _hand_on(self, take: Callable[[bytes], Congestion]) -> None:
        try:
            congestion = take(self._pop())
        except Exception as error:
            self.fail(error)
        else:
            if congestion and not self.ended:
                self._transport.pause_reading()
                congestion.add_done_callback(self._resume)

    def _resume(self, _: object = None) -> None:
        if not self.ended:
            self._transport.resume_reading()

    def _pop(self) -> bytes:
        data, self.unread = b"".join(self.unread), []
        return data


class _Connection(asyncio.Protocol):
    """The methods named `on_` are the parser's."""

    transport: asyncio.Transport
    _response: Response

    def __init__(self, idle: dict["_Connection", float]) -> None:
        self._idle, self._parser = idle, httptools.HttpResponseParser(self)
        self._expecting = False

    async def exchange(self, request_head: bytes, body: bytes) -> Response:
        if self.transport.is_closing():
            raise ConnectionFailed("The server closed the connection.")
        self._expecting, self._response = True, (response := Response(self.transport))
        try:
            # Given an empty piece, Python 3.13's own loop spins.
            self.transport.writelines((request_head, body) if body else (request_head,))
            while not response.status:
                await response.more()
        except BaseException:
            response.close()
            raise
        return response

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._response = Response(self.transport)  # For a server that hangs up before it is asked.

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.transport.abort()
            if self._expecting:
                self._response.fail(ConnectionFailed(f"Its answer is not valid HTTP: {error}"))
        self._response.received()

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        del self._parser  # It refers back to this.
        response = self._response
        if response.status and not error and not response.headers.keys() & {"content-length", "transfer-encoding"}:
            response.ended = not response.error
            response.received()
        elif not response.ended:
            response.fail(ConnectionFailed("The server closed the connection."))

    def on_message_begin(self) -> None:
        if not self._expecting:
            raise ConnectionFailed("Nothing was asked.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._response.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._response.status = status

    def on_body(self, data: bytes) -> None:
        self._response.unread.append(data)

    def on_message_complete(self) -> None:
        if self._response.status:
            self._expecting, self._response.ended = False, True
            if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
                self._idle[self] = time.monotonic()
            else:
                self.transport.abort()


class _Origin(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None


class Session:
    """A pool of connections, which lasts as long as its context."""

    def __init__(self) -> None:
        self._idle: defaultdict[_Origin, dict[_Connection, float]] = defaultdict(dict)

    async def __aenter__(self) -> Self:
        self._sweeping = asyncio.create_task(self._keep_sweeping())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._sweeping.cancel()
        self._drop_idle(0)

    async def request(self, method: str, url: str, headers: Mapping[str, str], body: bytes = b"") -> Response:
        origin, opening = _addressed(method, url)
        request_head = head(opening, {**headers, "content-length": str(len(body))} if body else headers)
        if connection := self._reuse(origin):
            try:
                return await connection.exchange(request_head, body)
            except ConnectionFailed:  # The server may have just dropped it. Only a GET is safe to repeat.
                if method != "GET":
                    raise
        return await (await self._connect(origin)).exchange(request_head, body)

    def _reuse(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            if not (connection := idle.popitem()[0]).transport.is_closing():
                return connection
        return None

    async def _connect(self, origin: _Origin) -> _Connection:
        connection, loop = _Connection(self._idle[origin]), asyncio.get_running_loop()
        async with asyncio.timeout(_CONNECT_S):
            try:
                await loop.create_connection(lambda: connection, origin.host, origin.port, ssl=origin.tls)
            except OSError as error:
                raise Unreachable(f"{origin.host}:{origin.port}", error) from error
        return connection

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._drop_idle(_IDLE_S)

    def _drop_idle(self, seconds: float) -> None:
        stale = time.monotonic() - seconds
        for connection in [one for idle in self._idle.values() for one, since in idle.items() if since <= stale]:
            connection.transport.abort()


@lru_cache(maxsize=2**14)
def _addressed(method: str, text: str) -> tuple[_Origin, str]:
    url = URL(text)
    opening = f"{method} {url.raw_path_qs} HTTP/1.1\r\nhost: {url.host_port_subcomponent}\r\nuser-agent: cairn"
    return _Origin(url.raw_host or "", url.port or 0, _tls() if url.scheme == "https" else None), opening
