"""Putting the router together, and running it."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from cairn_router.ahead import PrefillAhead
from cairn_router.app import build_app
from cairn_router.auth import Gate
from cairn_router.catalogs import Servers, discover, follow_redis
from cairn_router.dispatch import Dispatcher
from cairn_router.fleet import Fleet
from cairn_router.inference import Inference
from cairn_router.planner import Planner
from cairn_store.connection import Connection
from cairn_store.conversations import Conversations
from cairn_worker.client import new_session

REDIS_URL_VARIABLE = "CAIRN_REDIS_URL"

# Longer than clients keep an idle connection, so that they never send on one that is being closed.
_KEEP_ALIVE_S = 120
_MOST_SETTLING_S = 1


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for whoever runs the router."""
        yield

    async def cut_requests(self) -> None:
        requests = list(self.server_state.tasks)
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)


async def serve(listener: socket.socket, redis_url: str, gate: Gate, servers: Servers | None = None) -> None:
    """Serve until cancelled: the given servers, or else the catalog in Redis."""
    connection = Connection(redis_url)
    async with new_session() as session:
        fleet = Fleet(session, connection)
        conversations = Conversations(connection)
        planner = Planner(fleet, conversations)
        ahead = PrefillAhead(planner, conversations)
        app = build_app(gate, fleet, Inference(gate, fleet, Dispatcher(planner, ahead)))
        config = uvicorn.Config(
            app, http="httptools", ws="none", lifespan="off", timeout_keep_alive=_KEEP_ALIVE_S,
            log_config=None, log_level="warning", access_log=False, proxy_headers=False,
        )  # fmt: skip
        catalog = discover(fleet, session, servers) if servers else follow_redis(fleet, connection)
        server = _Server(config)

        async def accept() -> None:
            await _settled(fleet)
            await server.serve([listener])

        try:
            await asyncio.gather(catalog, accept())
        finally:
            await server.cut_requests()
            ahead.close()
            fleet.close()
            await connection.close()


async def _settled(fleet: Fleet) -> None:
    """Requests that queued on the socket during a restart should not get a 503 for want of a moment."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_MOST_SETTLING_S):
            while fleet.not_ready():
                await asyncio.sleep(0.01)
