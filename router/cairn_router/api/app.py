"""The router's public routes."""

import time
from datetime import UTC, datetime
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from cairn_prompt import Json
from cairn_router.api.auth import Authenticator
from cairn_router.api.inference import INFERENCE_PATHS, Inference
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.dialects import MESSAGES_PATH, dialect_for
from cairn_router.protocol.errors import ApiError
from cairn_router.serving.reply_stream import new_request_id
from cairn_store.catalog import Deployment
from cairn_store.requests import CLIENT_LEFT


def new_app() -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        exception_handlers=dict.fromkeys((ApiError, HTTPException, RequestValidationError), error_response),
    )
    app.add_exception_handler(ClientDisconnect, _no_answer)
    return app


def build_app(auth: Authenticator, fleet: Fleet, inference: Inference) -> FastAPI:
    app = new_app()
    started = int(time.time())

    def described(request: Request, name: str) -> Json:
        if _speaks_messages(request):
            created = datetime.fromtimestamp(started, UTC).isoformat()
            return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return {"id": name, "object": "model", "created": started, "owned_by": "cairn"}

    for path in INFERENCE_PATHS:
        app.router.add_route(path, inference, methods=["POST"])  # type: ignore[arg-type]  # It takes ASGI too.

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        team = auth.admit(request.headers, fleet)
        names = [name for one in fleet.deployments if _can_answer(one) for name in team.usable_names(one)]
        data = [described(request, name) for name in dict.fromkeys(names)]
        if _speaks_messages(request):
            first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
            return {"data": data, "has_more": False, "first_id": first, "last_id": last}
        return {"object": "list", "data": data}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Json:
        fleet.deployment(name, auth.admit(request.headers, fleet))
        return described(request, name)

    return app


def with_inference_first(app: ASGIApp, inference: Inference) -> ASGIApp:
    """Each chunk of a stream would otherwise pass through all of FastAPI's middleware, which it has no use for."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        await (inference if scope["method"] == "POST" and scope["path"] in INFERENCE_PATHS else app)(
            scope, receive, send
        )

    return dispatch


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Pages of these origins may read the answers. That is no key: the guard on a keyless endpoint still holds."""
    if not origins:
        return app
    # The SDKs add headers of their own.
    return CORSMiddleware(app, origins, allow_methods=("GET", "POST"), allow_headers=("*",), expose_headers=("*",))


def _can_answer(deployment: Deployment) -> bool:
    """Now, or once its workers have started."""
    return deployment.expects_workers or any(worker.role == "decode" for worker in deployment.workers)


def _speaks_messages(request: Request) -> bool:
    return "anthropic-version" in request.headers


async def _no_answer(request: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT)


async def error_response(request: Request, error: ApiError | HTTPException | RequestValidationError) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = ApiError(400, " ".join(f"{one['loc'][-1]}: {one['msg']}." for one in error.errors()))
    if isinstance(error, HTTPException):
        phrase = HTTPStatus(error.status_code).phrase
        error = ApiError(error.status_code, f"{phrase}: {request.method} {request.url.path}.")
    request_id = new_request_id()
    dialect = dialect_for(MESSAGES_PATH if _speaks_messages(request) else request.url.path, request.headers, request_id)
    headers = {"x-request-id": request_id, **dialect.headers, **error.headers}
    return JSONResponse(dialect.error_body(error), error.status, headers)
