"""Putting the router together, and running it."""

import asyncio
import gc
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from prometheus_client import REGISTRY

from cairn_engines.client import new_session
from cairn_router.api.admin import admin_routes
from cairn_router.api.app import build_app, new_app, with_cors, with_inference_first
from cairn_router.api.auth import Authenticator
from cairn_router.api.health import health_routes
from cairn_router.api.http_server import HttpServer
from cairn_router.api.inference import Inference
from cairn_router.api.origins import cors_origins
from cairn_router.api.read_limits import ReadLimits
from cairn_router.api.records import record_routes
from cairn_router.api.ui.routes import ui_routes
from cairn_router.api.usage import usage_routes
from cairn_router.background.demand import DemandReporter
from cairn_router.background.drain import Drain
from cairn_router.background.load_sharing import keep_sharing_load
from cairn_router.background.prefill_ahead import PrefillAhead
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.recent import RecentTurns
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.fleet.catalog_sources import Operators, Servers, discover, follow_catalog
from cairn_router.fleet.fleet import Fleet
from cairn_router.scheduling.admission import Admission
from cairn_router.scheduling.body_budget import BodyBudget
from cairn_router.scheduling.scheduler import Scheduler
from cairn_router.scheduling.shedding import LoadShedder
from cairn_router.scheduling.standby import Standby
from cairn_router.serving.pipeline import Pipeline
from cairn_router.telemetry.metrics import FleetGauges
from cairn_router.telemetry.tracing import Tracing
from cairn_router.telemetry.usage_ledger import UsageLedger
from cairn_store.connection import Connection
from cairn_store.conversations import Conversations
from cairn_store.holds import Holds
from cairn_store.loads import Loads
from cairn_store.replies import Replies

_MAX_SETTLING_S = 3
# A Service goes on sending new connections to a pod for a moment after the pod is told to stop.
_LINGER_S = 5
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
# A client that has stopped reading, or whose machine is gone, holds a place on a worker.
_MAX_UNREAD_MS = 60_000


@dataclass(frozen=True)
class Replica:
    """What a router has when it is one of several behind a Service."""

    health_listener: socket.socket
    drain_s: int
    operators: Operators | None = None
    terminated: asyncio.Event = field(default_factory=asyncio.Event)


async def serve(
    listener: socket.socket,
    redis_url: str,
    auth: Authenticator,
    servers: Servers | None = None,
    replica: Replica | None = None,
) -> None:
    """Serve the given servers, or else the catalog in Redis, until cancelled or, as a replica, drained."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _MAX_UNREAD_MS)
    connection = Connection(redis_url)
    async with new_session() as session:
        fleet = Fleet(session, connection)
        conversations = Conversations(connection)
        scheduler, editor = Scheduler(fleet, conversations), HistoryEditor(Replies(connection))
        gaps, standby = Gaps(), Standby(fleet)
        admission = Admission(scheduler, Holds(connection), gaps)
        ahead = PrefillAhead(scheduler, admission, editor, conversations)
        tracker, recent = ConversationTracker(conversations), RecentTurns(on_forget=ahead.withdraw)
        drain = Drain(fleet, recent, scheduler, editor, ahead)
        ledger, tracing = UsageLedger(connection), Tracing(os.environ)
        budget, shedder = BodyBudget(fleet), LoadShedder()
        pipeline = Pipeline(
            tracker, gaps, admission, scheduler, standby, shedder, editor, ahead, recent, ledger, tracing, connection
        )
        inference = Inference(auth, fleet, budget, shedder, standby, pipeline, connection)
        app = build_app(auth, fleet, inference)
        app.include_router(admin_routes(auth, fleet, budget, tracker, editor))
        app.include_router(record_routes(auth, fleet, connection))
        app.include_router(usage_routes(auth, fleet, connection))
        app.include_router(ui_routes())
        routes = with_inference_first(ReadLimits(app, auth, fleet, budget, shedder), inference)
        server = HttpServer(with_cors(routes, cors_origins(os.environ)), listener)
        REGISTRY.register(FleetGauges(fleet, connection, admission.wanted_tokens, standby.held))

        async def accept() -> None:
            await _settled(fleet)
            # Requests leave few cycles, and every collection would go through all that has been imported.
            gc.freeze()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            await server.serve_forever()

        operators = replica.operators if replica else None
        jobs = [discover(fleet, session, servers) if servers else follow_catalog(fleet, connection, session, operators)]
        jobs += [drain.run(), keep_sharing_load(fleet, Loads(connection)), ledger.keep_flushing(), shedder.watch()]
        jobs.append(DemandReporter(fleet, admission, standby, recent, connection).run())
        if replica:
            health = new_app()
            health.include_router(health_routes(auth, fleet, _until_first_ready(fleet.not_settled)))
            jobs.append(HttpServer(health, replica.health_listener).serve_forever())
            jobs.append(server.drain_when(replica.terminated, _LINGER_S, replica.drain_s))
        else:
            app.include_router(health_routes(auth, fleet, fleet.not_ready, fleet.refusal))

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(job) for job in jobs]
                await accept()
                for task in tasks:
                    task.cancel()
        finally:
            ahead.close()
            fleet.close()
            await ledger.close()
            await connection.close()
            await tracing.close()


def _until_first_ready(not_ready: Callable[[], str | None]) -> Callable[[], str | None]:
    """All replicas see the same workers, so one that hangs would otherwise take every replica out at once."""
    was_ready = False

    def cause() -> str | None:
        nonlocal was_ready
        was_ready = was_ready or not_ready() is None
        return None if was_ready else not_ready()

    return cause


async def _settled(fleet: Fleet) -> None:
    """Requests that queued on the socket during a restart should not get a 503 for want of a moment."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_MAX_SETTLING_S):
            while fleet.not_ready():
                await asyncio.sleep(0.01)
