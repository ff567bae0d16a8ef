"""One socket to Redis that all requests share, for the calls that every turn makes.

redis-py takes a connection from its pool for each call, which costs more CPU than all else that the router does for
a short request. Here commands are written as they come, and Redis runs and answers them in that order.
"""

import asyncio
from collections import deque
from typing import Any, cast

import hiredis
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, UnixDomainSocketConnection
from redis.exceptions import ConnectionError as RedisConnectionError

Word = str | bytes | int | float

# Time is counted in ticks, so that a pause of this process is not taken for one of Redis.
_TICKS = 4
# A command that nobody waits for goes with the next that somebody does, or else after this.
_MOST_DELAY_S = 0.02


class Link(asyncio.Protocol):
    def __init__(self, settings: AbstractConnection, timeout_s: float) -> None:
        self.closed = False
        self.scripts: dict[str, str] = {}
        """Those that Redis has been given, and their digests."""
        self._loop, self._reader = asyncio.get_running_loop(), hiredis.Reader(encoding="utf-8")
        self._transport: asyncio.Transport | None = None
        self._unsent: list[bytes] = []
        self._awaited: deque[tuple[int, asyncio.Future[Any] | None]] = deque()
        self._tick = 0
        self._flush_is_due = self._timer_is_set = False
        self._running = asyncio.create_task(self._run(settings, timeout_s))
        if settings.password:
            self.send(("AUTH", *filter(None, (settings.username, settings.password))))
        if settings.db:
            self.send(("SELECT", settings.db))

    def send(self, command: tuple[Word, ...], answer: asyncio.Future[Any] | None = None) -> None:
        # First, since it can raise: a command that is awaited but never sent would shift every later answer.
        packed = hiredis.pack_command(command)  # type: ignore[arg-type]  # its stub allows one word
        self._awaited.append((self._tick, answer))
        self._unsent.append(packed)
        if answer and not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)
        elif not answer and not self._timer_is_set:
            self._timer_is_set = True
            self._loop.call_later(_MOST_DELAY_S, self._flush_late)

    def close(self, cause: object = "the connection was closed") -> None:
        self.closed = True
        self._running.cancel()
        if self._transport:
            self._transport.abort()
        while self._awaited:
            if (answer := self._awaited.popleft()[1]) and not answer.done():
                answer.set_exception(RedisConnectionError(str(cause)))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush()

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        while self._awaited and (reply := self._reader.gets()) is not False:
            if isinstance(reply, hiredis.ReplyError):
                # A new link mends what can be mended: flushed scripts, or a primary that has become a replica.
                return self.close(reply)
            if (answer := self._awaited.popleft()[1]) and not answer.done():
                answer.set_result(reply)
        return None

    def connection_lost(self, error: Exception | None) -> None:
        self.close(error or "Redis closed the connection")

    def _flush(self) -> None:
        """Each write costs a system call here, and wakes Redis."""
        self._flush_is_due = False
        if self._unsent and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(self._unsent))
            self._unsent.clear()

    def _flush_late(self) -> None:
        self._timer_is_set = False
        self._flush()

    async def _run(self, settings: AbstractConnection, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._connect(settings)
        except OSError as error:
            return self.close(str(error) or "it accepts no connection")
        while not self._awaited or self._tick - self._awaited[0][0] <= _TICKS:
            await asyncio.sleep(timeout_s / _TICKS)
            self._tick += 1
        return self.close(f"it has not answered for {timeout_s:g} s")

    async def _connect(self, settings: AbstractConnection) -> None:
        if isinstance(settings, UnixDomainSocketConnection):
            await self._loop.create_unix_connection(lambda: self, settings.path)
        elif isinstance(settings, Connection):
            tls = settings.ssl_context.get() if isinstance(settings, SSLConnection) else None
            await self._loop.create_connection(lambda: self, settings.host, settings.port, ssl=tls)
