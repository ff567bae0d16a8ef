"""The HTTP routes of a worker that embeds or reranks."""

import asyncio

from aiohttp import web

from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.wire import EMBEDDINGS_PATH, RERANK_PATH
from cairn_worker.service import Service


class Encoder(Service):
    def __init__(self, token: str, engine: LlamaCpp, slots: int) -> None:
        super().__init__(token, engine, {"/v1/models": "GET", "/metrics": "GET"})
        self._slots, self._encoding = slots, asyncio.Lock()

    def application(self) -> web.Application:
        app = super().application()
        for path in (EMBEDDINGS_PATH, RERANK_PATH):
            app.router.add_post(path, self._encode)
        return app

    async def _encode(self, request: web.Request) -> web.Response:
        """For some models the server reuses a slot's prefix, which would show one team what another has sent."""
        await request.read()
        async with self._encoding:
            for slot in range(self._slots):
                await self._engine.erase(slot)
            return await self._proxy(request)
