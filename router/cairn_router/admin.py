"""The routes that show what the router does."""

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.requests import empty_send

from cairn_prompt import Json
from cairn_router.auth import Gate
from cairn_router.downstream import Downstream
from cairn_router.editor import Editor
from cairn_router.errors import ApiError, blame_client, unavailable
from cairn_router.fleet import Fleet, Worker
from cairn_router.inference import read_turn
from cairn_router.planner import Planner
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.requests import read_request
from cairn_worker.client import FAILURES


def admin_routes(gate: Gate, fleet: Fleet, planner: Planner, editor: Editor, connection: Connection) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/workers")
    async def workers(request: Request) -> list[Json]:
        gate.admit(request.headers)
        return [
            {
                "name": entry.name,
                "model": deployment.model,
                "role": entry.role,
                "revision": entry.revision,
                "state": entry.state,
                "url": entry.url,
                "ready": (worker := fleet.worker(entry.name)) is not None and worker.ready,
                **(_remarks(worker) if worker else {}),
            }
            for deployment in fleet.deployments
            for entry in deployment.workers
        ]

    @routes.get("/requests/{request_id}")
    async def record(request: Request, request_id: str) -> Response:
        team = gate.admit(request.headers)
        try:
            found = await read_request(connection, request_id)
        except StoreUnavailable as error:
            raise unavailable("Redis, which holds the records, does not answer.") from error
        if found is None or found.team != team:
            cause = (
                f"There is no record of {request_id[:200]!r}. One is kept from a request's end, for checkpoints.ttl."
            )
            raise ApiError(404, cause, "request_not_found")
        return Response(msgspec.json.encode(found), media_type="application/json")

    @routes.post("/render")
    async def render(request: Request) -> Json:
        turn = await read_turn(gate, fleet, request.scope, Downstream(request.receive, empty_send))
        lineage = await planner.recognise(turn)
        pool = await fleet.decode_pool(turn.deployment, turn.revision)
        if not pool:
            raise unavailable(f"No decode worker of {turn.deployment.model} is ready.")
        worker = next((one for one in pool if lineage.relative and one.name == lineage.relative.worker), pool[0])
        if worker.engine.renderer is None:
            raise ApiError(501, f"The engine of {worker.name} has no route that renders a prompt.", "cannot_render")
        try:
            draft = await editor.draft(turn, lineage, worker)
            prompt = await worker.engine.renderer.apply_template(draft.request)
        except FAILURES as error:
            blame_client(error)
            raise unavailable(f"The worker {worker.name} failed. {error}") from error
        return {"prompt": prompt, "worker": worker.name, "policy": worker.policy(turn.deployment).summary}

    return routes


def _remarks(worker: Worker) -> Json:
    return {name: value for name, value in {"waiting": worker.status.waiting, "note": worker.note}.items() if value}
