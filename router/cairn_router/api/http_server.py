"""uvicorn, set up to run beside the router's other tasks."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from cairn_router.api.http_limits import BoundedProtocol
from cairn_router.api.listener import BACKLOG

# Longer than clients keep an idle connection, so that they never send on one that is being closed.
IDLE_S = 120
# In one round, uvloop accepts one connection for each descriptor. A busy router has few rounds a second.
_ACCEPTS_A_ROUND = 32


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            backlog=BACKLOG,
            ws="none",
            lifespan="off",
            timeout_keep_alive=IDLE_S,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)
        self._listener = listener

    async def serve_forever(self) -> None:
        """Once cancelled, it cancels the requests under way, and lets them say so to their clients."""
        try:
            await self.serve([self._listener, *(self._listener.dup() for _ in range(_ACCEPTS_A_ROUND - 1))])
        finally:
            for accepting in self.servers if self.started else ():
                accepting.close()
            requests = list(self.server_state.tasks)
            for request in requests:
                if not request.cancelling():
                    request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)

    async def drain_when(self, terminated: asyncio.Event, linger_s: int, drain_s: int) -> None:
        """`serve_forever` then accepts for `linger_s` more, gives the requests under way `drain_s`, and returns."""
        await terminated.wait()
        self.config.timeout_lame_duck, self.config.timeout_graceful_shutdown = linger_s, drain_s
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the router."""
        yield
