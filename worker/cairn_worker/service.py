"""What every llama.cpp worker does, whatever its task: it checks the deployment's token, and knows when it is idle."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Mapping

import msgspec
from aiohttp import web

from cairn_engines import wire
from cairn_engines.client import ServerError
from cairn_engines.llamacpp.server import LlamaCpp

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# Above the router's limit on a body, which it may have spelled longer.
_MAX_BODY_BYTES = 128 * 2**20
_QUIET_S = 3


class Service:
    def __init__(self, token: str, engine: LlamaCpp, passed_on: Mapping[str, str]) -> None:
        """`passed_on` has the method of each path that the engine answers by itself."""
        self._engine, self._passed_on = engine, passed_on
        self._authorization = wire.bearer(token)["Authorization"].encode()
        self._working, self._worked_at = 0, 0.0

    async def until_idle(self) -> None:
        """Peers come for a conversation's snapshots only once its last stream here has ended."""
        self._worked_at = time.monotonic()
        while self._working or time.monotonic() < self._worked_at + _QUIET_S:
            await asyncio.sleep(0.1)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._authenticate, self._count_work], client_max_size=_MAX_BODY_BYTES)
        for path, method in self._passed_on.items():
            app.router.add_route(method, path, self._proxy)
        return app

    @web.middleware
    async def _authenticate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                raise ServerError(401, "This worker answers only to its deployment's token.")
            return await handler(request)
        except ServerError as error:
            body = {"error": {"message": error.message, "code": error.code}}
            headers = {wire.AFTER_PREFILL_HEADER: "1"} if error.after_prefill else None
            return web.json_response(body, status=error.status, headers=headers)

    @web.middleware
    async def _count_work(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "GET":
            return await handler(request)
        self._working += 1
        try:
            response = await handler(request)
        finally:
            self._working -= 1
        # Peers go on asking for snapshots for as long as this worker answers, so only one that is given counts.
        if response.status == 200:
            self._worked_at = time.monotonic()
        return response

    async def _proxy(self, request: web.Request) -> web.Response:
        body = msgspec.Raw(await request.read()) if request.method == "POST" else None
        async with await self._engine.open(request.path, body) as reply:
            return web.Response(body=await reply.read(), content_type=reply.content_type)
