"""The routes that need no key: health, readiness and metrics."""

from collections.abc import Callable

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cairn_prompt import Json
from cairn_router.errors import ApiError, unavailable

POLICY_REFUSED = "policy_refused"


def health_routes(not_ready: Callable[[], str | None], refusal: Callable[[], str | None] = lambda: None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/healthz")
    async def healthz() -> Json:
        return {"status": "ok"}

    @routes.get("/readyz")
    async def readyz() -> Json:
        if cause := refusal():
            raise ApiError(503, cause, POLICY_REFUSED)
        if cause := not_ready():
            raise unavailable(f"The router is not ready: {cause}.")
        return {"status": "ready"}

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return routes
