"""Accepting connections, and ending them."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress

from cairn_router.http.connection import Connection, Handler
from cairn_router.http.exchange import Exchange

# Longer than clients keep an idle connection, so that they never send on one that is being closed.
_KEEP_ALIVE_S = 120
_SWEEP_S, _POLL_S = 5, 0.1
_BACKLOG = 2048


class Server:
    def __init__(self, handle: Handler, listener: socket.socket) -> None:
        self._handle, self._listener = handle, listener
        self._connections: set[Connection] = set()
        self._keeps_alive = True

    async def serve_forever(self) -> None:
        async with self._running():
            await asyncio.Event().wait()

    async def serve_until(self, terminated: asyncio.Event, linger_s: float, drain_s: float) -> None:
        """It then accepts for `linger_s` more, and gives the requests under way `drain_s` to end."""
        async with self._running() as accepting:
            await terminated.wait()
            # Busy clients move to another replica now, and none sends on a connection just as it is closed.
            self._keeps_alive = False
            await asyncio.sleep(linger_s)
            accepting.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_s):
                    while self._connections:
                        self._end_idle(0)
                        await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[asyncio.Server]:
        accepting = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._serve, self._connections), sock=self._listener, backlog=_BACKLOG
        )
        sweeping = asyncio.create_task(self._keep_sweeping())
        try:
            yield accepting
        finally:
            accepting.close()
            tasks = [sweeping, *(connection.task for connection in self._connections)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _serve(self, exchange: Exchange) -> Awaitable[None]:
        exchange.keep_alive = exchange.keep_alive and self._keeps_alive
        return self._handle(exchange)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._end_idle(_KEEP_ALIVE_S)

    def _end_idle(self, seconds: float) -> None:
        stale = time.monotonic() - seconds
        for connection in self._connections:
            if connection.idle_since is not None and connection.idle_since <= stale:
                connection.task.cancel()
