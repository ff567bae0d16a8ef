"""The routes that show what the router does."""

import msgspec
from fastapi import APIRouter, Request, Response

from cairn_engines.client import FAILURES
from cairn_engines.wire import CHAT_PATH
from cairn_prompt import Json
from cairn_router.api.auth import Authenticator, require_admin
from cairn_router.api.exchange import Upload
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet, none_ready
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError, raise_if_client_error, unavailable
from cairn_router.protocol.validation import check_body, decode_reserving
from cairn_router.scheduling.body_budget import BodyBudget, HeldBytes
from cairn_router.serving.reply_stream import new_request_id
from cairn_store.catalog import ADMIN, TeamEntry


def admin_routes(
    auth: Authenticator,
    fleet: Fleet,
    budget: BodyBudget,
    tracker: ConversationTracker,
    editor: HistoryEditor,
) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @routes.get("/workers")
    async def workers(request: Request) -> list[Json]:
        require_admin(auth.admit(request.headers, fleet))
        return [
            {
                "name": entry.name,
                "model": deployment.model,
                "role": entry.role,
                "revision": entry.revision,
                "state": entry.state,
                "url": entry.url,
                "ready": (worker := fleet.worker(entry.name)) is not None and worker.in_service,
                **(_notes(worker) if worker else {}),
            }
            for deployment in fleet.deployments
            for entry in deployment.workers
        ]

    @routes.get("/models")
    async def models(request: Request) -> list[Json]:
        team = auth.admit(request.headers, fleet)
        return [
            {
                "name": name,
                "aliases": deployment.aliases if name == deployment.model else (),
                "ready": bool(fleet.pool(deployment, "home")),
                "ttl": deployment.ttl_s,
            }
            for deployment in fleet.deployments
            for name in team.usable_models(deployment)
        ]

    @routes.get("/teams")
    async def teams(request: Request) -> Response:
        caller = auth.admit(request.headers, fleet)
        shown = [
            {"name": team.name, "models": team.models, "limits": team.limits, "keys": len(team.key_digests)}
            for team in (fleet.teams if caller is ADMIN else [caller])
        ]
        document = {"caller": caller.name, "admin": caller is ADMIN, "teams": shown}
        return Response(msgspec.json.encode(document), media_type="application/json")

    @routes.post("/render")
    async def render(request: Request) -> Json:
        team = require_admin(auth.admit(request.headers, fleet), or_check=True)
        with budget.request_of(team) as held:
            raw = await Upload(request.receive, request.headers).read(held.reserve)
            team = require_admin(auth.admit(request.headers, fleet), or_check=True)  # An upload can outlast its key.
            return await rendered(request, team, check_body(decode_reserving(raw, held.reserve), chat=True), held)

    async def rendered(request: Request, team: TeamEntry, body: Json, held: HeldBytes) -> Json:
        turn = Turn.read(
            new_request_id(), CHAT_PATH, request.headers, body, team, fleet.deployment(body["model"], team)
        )
        held.reserve_in_all(turn.memory_bytes)
        match = await tracker.recognise(turn)
        pool = await fleet.home_pool(turn.deployment, turn.revision)
        if not pool:
            raise unavailable(none_ready(turn.deployment))
        worker = next((one for one in pool if match.previous and one.name == match.previous.worker), pool[0])
        if worker.engine.renderer is None:
            raise ApiError(501, f"The engine of {worker.name} has no route that renders a prompt.", "cannot_render")
        try:
            async with worker.health.pending.unless_hung():
                prepared = await editor.prepare(turn, match, worker, held.reserve)
                prompt = await worker.engine.renderer.apply_template(prepared.request)
        except FAILURES as error:
            raise_if_client_error(error)
            raise unavailable(f"The worker {worker.name} failed. {error}") from error
        policy = worker.policy(turn.deployment)
        declared = {"policy": policy.summary, "history": policy.rules.history, "keeps": policy.promises(turn.body)}
        return {"prompt": prompt, "worker": worker.name, **declared}

    return routes


def _notes(worker: Worker) -> Json:
    notes = {
        "waiting": worker.status.waiting,
        "note": worker.note,
        "restarts": worker.restarts,
        "restarted": worker.restarted_at,
    }
    return {name: value for name, value in notes.items() if value}
