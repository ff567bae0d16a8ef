"""A team's share of the router on the routes that read: its records, its usage and its models."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cairn_router.api.app import error_response
from cairn_router.api.auth import Authenticator
from cairn_router.api.exchange import head_bytes, write_and_drain
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError
from cairn_router.scheduling.body_budget import BodyBudget
from cairn_router.scheduling.shedding import LoadShedder
from cairn_store.catalog import ADMIN, TeamEntry

_ANSWERS_AT_ONCE = 4
"""One can have megabytes, which stay in memory until its client has read them."""
_UNREAD_BODY_BYTES = 384 * 2**10
"""More than uvicorn takes of a body while nothing reads it."""


class ReadLimits:
    def __init__(
        self, app: ASGIApp, auth: Authenticator, fleet: Fleet, budget: BodyBudget, shedder: LoadShedder
    ) -> None:
        self._app, self._auth, self._fleet, self._budget, self._shedder = app, auth, fleet, budget, shedder
        self._answering: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_ANSWERS_AT_ONCE))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_drain(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await write_and_drain(send, message.get("body", b""))
                message = {"type": "http.response.body"}
            await send(message)

        async def answer() -> None:
            await self._app(scope, receive, send_and_drain)

        if (team := self._team(scope)) is None or team is ADMIN:
            await self._app(scope, receive, send)
            return
        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
        try:
            with self._budget.request_of(team, head_bytes(scope) + has_body * _UNREAD_BODY_BYTES):
                async with self._answering[team.caller]:
                    await self._shedder.let_others_run(team.caller)
                    await self._shedder.run(team.caller, answer())
        except ApiError as refusal:
            response = await error_response(Request(scope), refusal)
            await response(scope, receive, send)

    def _team(self, scope: Scope) -> TeamEntry | None:
        with suppress(ApiError):  # The route itself says what is wrong, if it needs a key.
            return self._auth.admit(Headers(scope=scope), self._fleet)
        return None
