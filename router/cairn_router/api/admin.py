"""The routes that show what the router does."""

import time
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from cairn_engines.client import FAILURES
from cairn_engines.wire import CHAT_PATH
from cairn_prompt import Json
from cairn_router.api.auth import CHECK_TEAM, Authenticator, refuse_check, require_admin
from cairn_router.api.exchange import Upload
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet, none_ready
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError, raise_if_client_error, unavailable
from cairn_router.protocol.validation import Charge, check_body, decode_charged
from cairn_router.scheduling.body_budget import BodyBudget
from cairn_router.serving.reply_stream import new_request_id
from cairn_store.catalog import ADMIN, TeamEntry
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.requests import MAX_LISTED, list_requests, read_request

_NO_RECORDS = "Redis, which holds the records, does not answer."


def admin_routes(
    auth: Authenticator,
    fleet: Fleet,
    budget: BodyBudget,
    tracker: ConversationTracker,
    editor: HistoryEditor,
    connection: Connection,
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
        return [
            {"name": deployment.model, "aliases": deployment.aliases, "ready": bool(fleet.pool(deployment, "home"))}
            for deployment in filter(auth.admit(request.headers, fleet).may_use, fleet.deployments)
        ]

    @routes.get("/teams")
    async def teams(request: Request) -> Response:
        caller = auth.admit(request.headers, fleet)
        shown = [
            {"name": team.name, "models": team.models, "limits": team.limits, "keys": len(team.key_digests)}
            for team in (fleet.teams if caller is ADMIN else [caller])
        ]
        return _json({"caller": caller.name, "admin": caller is ADMIN, "teams": shown})

    @routes.get("/requests")
    async def records(
        request: Request,
        team: str | None = None,
        since: Annotated[float, Query(gt=0, le=10**9)] = 3600,
        order: Literal["newest", "slowest"] = "newest",
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
    ) -> Response:
        caller = refuse_check(auth.admit(request.headers, fleet))
        if team not in (None, caller.name):
            require_admin(caller)
        names = [caller.name, *([*(one.name for one in fleet.teams), CHECK_TEAM] if caller is ADMIN else ())]
        if team is not None and team not in names:
            raise ApiError(404, f"There is no team {team[:200]!r}. These are: {', '.join(names)}.", "team_not_found")
        max_listed = limit if order == "newest" else MAX_LISTED
        try:
            async with connection.large_reads[caller.name]:
                found = await list_requests(connection, [team] if team else names, time.time() - since, max_listed)
        except StoreUnavailable as error:
            raise unavailable(_NO_RECORDS) from error
        if order == "slowest":
            found.sort(key=lambda one: -(one.seconds.first_token or one.seconds.total or 0))
        return _json(found[:limit])

    @routes.get("/requests/{request_id}")
    async def record(request: Request, request_id: str) -> Response:
        team = refuse_check(auth.admit(request.headers, fleet))
        try:
            found = await read_request(connection, request_id)
        except StoreUnavailable as error:
            raise unavailable(_NO_RECORDS) from error
        if found is None or (team is not ADMIN and found.team != team.name):
            cause = (
                f"There is no record of {request_id[:200]!r}. One is kept from a request's end, for checkpoints.ttl."
            )
            raise ApiError(404, cause, "request_not_found")
        return _json(found)

    @routes.post("/render")
    async def render(request: Request) -> Json:
        team = require_admin(auth.admit(request.headers, fleet), or_check=True)
        with budget.request_of(team) as charge:
            document = decode_charged(await Upload(request.receive, request.headers).read(charge), charge)
            return await rendered(request, team, check_body(document, chat=True), charge)

    async def rendered(request: Request, team: TeamEntry, body: Json, charge: Charge) -> Json:
        turn = Turn.read(
            new_request_id(), CHAT_PATH, request.headers, body, team, fleet.deployment(body["model"], team)
        )
        match = await tracker.recognise(turn)
        pool = await fleet.home_pool(turn.deployment, turn.revision)
        if not pool:
            raise unavailable(none_ready(turn.deployment))
        worker = next((one for one in pool if match.previous and one.name == match.previous.worker), pool[0])
        if worker.engine.renderer is None:
            raise ApiError(501, f"The engine of {worker.name} has no route that renders a prompt.", "cannot_render")
        try:
            async with worker.health.pending.unless_hung():
                prepared = await editor.prepare(turn, match, worker, charge)
                prompt = await worker.engine.renderer.apply_template(prepared.request)
        except FAILURES as error:
            raise_if_client_error(error)
            raise unavailable(f"The worker {worker.name} failed. {error}") from error
        policy = worker.policy(turn.deployment)
        declared = {"policy": policy.summary, "history": policy.rules.history, "keeps": policy.promises(turn.body)}
        return {"prompt": prompt, "worker": worker.name, **declared}

    return routes


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def _notes(worker: Worker) -> Json:
    return {name: value for name, value in {"waiting": worker.status.waiting, "note": worker.note}.items() if value}
