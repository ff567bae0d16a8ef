"""A stock llama.cpp server."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import msgspec

from cairn_engines.adapter import EngineReply, EngineRequest, OnProgress
from cairn_engines.client import Response, ServerError
from cairn_engines.interface import Target
from cairn_engines.interruption import interrupted_if
from cairn_engines.llamacpp.body import for_generating
from cairn_engines.llamacpp.continuation import continuing
from cairn_engines.llamacpp.media import media_of
from cairn_engines.llamacpp.scopes import ScopeGuard
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.llamacpp.slots import POLL_S, Slots
from cairn_engines.llamacpp.stream import Stream
from cairn_engines.llamacpp.usage import counting_all_replies
from cairn_engines.models import ModelCheck
from cairn_engines.no_output import allowing_no_output
from cairn_engines.wire import CHAT_PATH, PrefillResult, Status, Text
from cairn_prompt import Json
from cairn_prompt.stable_prefix import stable_prefix
from cairn_store.connection import StoreUnavailable
from cairn_store.scopes import Scopes
from cairn_store.slot_leases import SlotLease, SlotLeases

_NO_CACHE = {"cache_prompt": False}


class _Props(msgspec.Struct):
    total_slots: int
    model_alias: str = ""
    media_marker: Text = ""
    """It is drawn at random when the server starts."""


class _Overtaken(Exception):
    pass


async def _turn_comes(request: EngineRequest, on_progress: OnProgress) -> bool:
    with suppress(StoreUnavailable):
        await asyncio.sleep(POLL_S)
        while await on_progress(request.held_tokens):
            await asyncio.sleep(POLL_S)
    return True


class StockAdapter:
    shares_state = False

    def __init__(self, target: Target) -> None:
        self._server = self.renderer = LlamaCpp(target.session, target.url, target.token)
        self._slots = Slots(self._server, SlotLeases(target.redis, target.name))
        self._guard, self._name = ScopeGuard(Scopes(target.redis, target.name)), ModelCheck(self._server)

    async def status(self) -> Status:
        props = msgspec.json.decode(await self._server.read("/props"), type=_Props)
        self._slots.count = props.total_slots
        self._guard.booted(props.media_marker)
        return Status(model=props.model_alias, slots=props.total_slots)

    @allowing_no_output
    @continuing
    @counting_all_replies
    @asynccontextmanager
    async def decode(self, request: EngineRequest) -> AsyncIterator[EngineReply]:
        body = await for_generating(request, self._server)
        async with self._slots.holding(request, await self._slots.lease_for_turn(request)) as lease:
            body = body | ({"id_slot": lease.slot} if lease else {})
            reusable = await self._guard.for_turn(request)
            async with (self._streaming if body.get("stream") else self._whole)(
                request, lease, body, reusable
            ) as answer:
                yield answer

    async def prefill_ahead(self, request: EngineRequest, on_progress: OnProgress) -> PrefillResult:
        tokens = await stable_prefix(request.body, self._server.render)
        if not await on_progress(request.held_tokens):
            return PrefillResult()
        while (lease := await self._slots.take(request, is_job=True)) is None or not lease.granted:
            await asyncio.sleep(POLL_S)
            if not await on_progress(request.held_tokens):
                return PrefillResult()
        with suppress(_Overtaken):
            async with self._slots.holding(request, lease):
                return await self._prefill(request, lease, tokens, on_progress)
        return PrefillResult()

    async def _prefill(
        self, request: EngineRequest, lease: SlotLease, tokens: list[int], on_progress: OnProgress
    ) -> PrefillResult:
        reusable = await self._guard.for_job(request, len(tokens))
        for reuse in (True, False):
            async with aclosing(
                self._server.prefill(lease.slot, tokens, media_of(request.body), reuse=reuse)
            ) as progress:
                # The turn must not wait for its job to start.
                overtaking = interrupted_if(partial(_turn_comes, request, on_progress), _Overtaken)
                async with overtaking, self._slots.launching(request, lease):
                    held = reused = await anext(progress, None)
                if (reused or 0) <= reusable:
                    while held is not None and await on_progress(held):
                        held = await anext(progress, None)
                    break
        return PrefillResult(len(tokens), max(0, len(tokens) - (reused or 0))) if held is None else PrefillResult()

    @asynccontextmanager
    async def _streaming(
        self, request: EngineRequest, lease: SlotLease | None, body: Json, reusable: float
    ) -> AsyncIterator[EngineReply]:
        """If the server has found more than the request may reuse, the request starts again without the cache."""
        for cache in ({}, _NO_CACHE) if reusable else (_NO_CACHE,):
            async with self._slots.launching(request, lease):
                response = await self._open(request.path, body | cache | {"return_progress": True})
            async with response:
                stream = Stream(response)
                progress = await stream.begin()
                if cache or (progress.cache if progress else math.inf) <= reusable:
                    try:
                        yield EngineReply(response, events=stream, prompt_tokens=progress.total if progress else None)
                    finally:
                        await self._guard.note(request, stream.tokens)
                    return

    @asynccontextmanager
    async def _whole(
        self, request: EngineRequest, lease: SlotLease | None, body: Json, reusable: float
    ) -> AsyncIterator[EngineReply]:
        """Only a stream tells when it has started, and what it reuses."""
        async with self._slots.launching(request, lease):
            pass
        async with await self._open(request.path, body | ({} if reusable == math.inf else _NO_CACHE)) as response:
            yield EngineReply(response)
        await self._guard.note(request, 0)

    async def _open(self, path: str, body: Json) -> Response:
        await self._name.confirm(body["model"])
        try:
            return await self._server.open(path, body)
        except ServerError as error:
            # A request that the template refuses also gets a 500. Rendering it alone tells which this is.
            if error.status == 500 and path == CHAT_PATH:
                await self._server.apply_template(body)
            raise
