"""GET /admin/usage."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime

import msgspec
from fastapi import APIRouter, Request, Response

from cairn_prompt import Json
from cairn_router.api.auth import Authenticator, refuse_check, require_admin
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_store.catalog import ADMIN
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.usage import COUNTS, DIMENSIONS, Usage, read_usage, today

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_SPAN = re.compile(r"([0-9]{1,9})([smhd]|$)")


def usage_routes(auth: Authenticator, fleet: Fleet, connection: Connection) -> APIRouter:
    routes = APIRouter()

    @routes.get("/admin/usage")
    async def usage(
        request: Request,
        team: str | None = None,
        since: str | None = None,
        until: str | None = None,
        by: str = ",".join(DIMENSIONS),
    ) -> Response:
        caller = refuse_check(auth.admit(request.headers, fleet))
        if team not in (None, caller.name):
            require_admin(caller)
        dimensions = _dimensions(by)
        last = date.max if until is None else _day("until", until)
        first = min(today(), last).replace(day=1) if since is None else _day("since", since)
        if first > last:
            raise ApiError(400, f"`since` is {first}, which is after `until`, {last}.")
        rows = read_usage(connection, first, last, team if caller is ADMIN else caller.name, users="user" in dimensions)
        try:
            async with connection.large_reads[caller.name]:
                return Response(msgspec.json.encode(await _summed(rows, dimensions)), media_type="application/json")
        except StoreUnavailable as error:
            raise unavailable("Redis, which holds the usage, does not answer.") from error

    return routes


def _dimensions(by: str) -> list[str]:
    names = list(dict.fromkeys(map(str.strip, by.split(","))))
    if not set(names) <= set(DIMENSIONS):
        raise ApiError(400, f"`by` is {by[:200]!r}. Write some of {', '.join(DIMENSIONS)}, with commas.")
    return names


def _day(name: str, text: str) -> date:
    """A bare number is seconds ago, as in /admin/requests."""
    if text and not _SPAN.sub("", text):
        ago_s = sum(int(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
        return datetime.fromtimestamp(max(0, time.time() - ago_s), UTC).date()
    with suppress(ValueError):
        return date.fromisoformat(text)
    raise ApiError(400, f"`{name}` is {text[:200]!r}. Write a day like 2027-01-31, or a time ago like 7d or 12h.")


async def _summed(rows: AsyncIterator[Usage], dimensions: Sequence[str]) -> list[Json]:
    sums: dict[tuple[date | str, ...], Usage] = {}
    async for row in rows:
        labels = tuple(getattr(row, name) for name in dimensions)
        sums[labels] = sums[labels].plus(row) if labels in sums else row
    return [dict(zip((*dimensions, *COUNTS), (*labels, *sums[labels].counts), strict=True)) for labels in sorted(sums)]
