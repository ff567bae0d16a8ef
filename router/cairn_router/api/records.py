"""The routes that give request records, and counts of refusals."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response

from cairn_router.api.auth import CHECK_TEAM, Authenticator, refuse_check, require_admin
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_store.catalog import ADMIN
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.requests import MAX_LISTED, count_refusals, list_requests, read_request

_NO_RECORDS = "Redis, which holds the records, does not answer."
_Since = Annotated[float, Query(gt=0, le=10**9)]


def record_routes(auth: Authenticator, fleet: Fleet, connection: Connection) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    @asynccontextmanager
    async def reading(request: Request, team: str | None) -> AsyncIterator[list[str]]:
        """Yields the teams that were asked for, if the key may see them."""
        caller = refuse_check(auth.admit(request.headers, fleet))
        if team not in (None, caller.name):
            require_admin(caller)
        names = [caller.name, *([*(one.name for one in fleet.teams), CHECK_TEAM] if caller is ADMIN else ())]
        if team is not None and team not in names:
            raise ApiError(404, f"There is no team {team[:200]!r}. These are: {', '.join(names)}.", "team_not_found")
        try:
            async with connection.large_reads[caller.name]:
                yield [team] if team else names
        except StoreUnavailable as error:
            raise unavailable(_NO_RECORDS) from error

    @routes.get("/requests")
    async def records(
        request: Request,
        team: str | None = None,
        conversation: str | None = None,
        since: _Since = 3600,
        order: Literal["newest", "slowest"] = "newest",
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
        fair: bool = False,
    ) -> Response:
        max_listed = limit if order == "newest" and not conversation else MAX_LISTED
        async with reading(request, team) as teams:
            found = await list_requests(connection, teams, time.time() - since, max_listed, fair=fair)
        if conversation:
            found = [one for one in found if one.conversation == conversation]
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

    @routes.get("/refusals")
    async def refusals(request: Request, team: str | None = None, since: _Since = 3600) -> Response:
        async with reading(request, team) as teams:
            counts = await count_refusals(connection, teams, time.time() - since)
        return _json([{"team": name, "limit": limit, "requests": n} for (name, limit), n in counts.most_common()])

    return routes


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")
