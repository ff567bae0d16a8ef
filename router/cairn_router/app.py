"""The router's OpenAI routes."""

import time
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from cairn_prompt import Json
from cairn_router.auth import Gate
from cairn_router.downstream import new_request_id
from cairn_router.errors import ApiError
from cairn_router.fleet import Fleet
from cairn_router.inference import Inference
from cairn_worker.wire import CHAT_PATH, COMPLETIONS_PATH


def new_app() -> FastAPI:
    return FastAPI(
        openapi_url=None, exception_handlers=dict.fromkeys((ApiError, HTTPException, RequestValidationError), _error)
    )


def build_app(gate: Gate, fleet: Fleet, inference: Inference) -> FastAPI:
    app = new_app()
    started = int(time.time())

    def described(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "cairn"}

    for path in (CHAT_PATH, COMPLETIONS_PATH):
        app.router.add_route(path, inference, methods=["POST"])  # type: ignore[arg-type]  # an ASGI app is allowed

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        usable = filter(gate.admit(request.headers, fleet).may_use, fleet.deployments)
        names = [name for deployment in usable for name in (deployment.model, *deployment.aliases)]
        return {"object": "list", "data": [described(name) for name in dict.fromkeys(names)]}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Json:
        fleet.deployment(name, gate.admit(request.headers, fleet))
        return described(name)

    return app


async def _error(request: Request, error: ApiError | HTTPException | RequestValidationError) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = ApiError(400, " ".join(f"{one['loc'][-1]}: {one['msg']}." for one in error.errors()))
    if isinstance(error, HTTPException):
        phrase = HTTPStatus(error.status_code).phrase
        error = ApiError(error.status_code, f"{phrase}: {request.method} {request.url.path}.")
    return JSONResponse(error.body, error.status, {"x-request-id": new_request_id(), **error.headers})
