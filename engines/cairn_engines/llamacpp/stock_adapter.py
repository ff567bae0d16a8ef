"""A stock llama.cpp server.

Left to itself, it gives a request the idle slot with the most similar prompt. Conversations that share a system
prompt then overwrite each other, so the router leases each conversation a slot of its own.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

import msgspec

from cairn_engines.adapter import EngineReply, EngineRequest, OnProgress
from cairn_engines.client import Response, ServerError
from cairn_engines.interface import Target
from cairn_engines.llamacpp.body import for_generating
from cairn_engines.llamacpp.continuation import continuing
from cairn_engines.llamacpp.media import media_of
from cairn_engines.llamacpp.scopes import ScopeGuard
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.llamacpp.stream import Stream
from cairn_engines.models import ModelCheck
from cairn_engines.no_output import allowing_no_output
from cairn_engines.wire import CHAT_PATH, LIVE_S, PrefillResult, Status
from cairn_prompt import Json
from cairn_prompt.stable_prefix import stable_prefix
from cairn_store.connection import StoreUnavailable
from cairn_store.scopes import Scopes
from cairn_store.slot_leases import SlotLease, SlotLeases

# Short, and renewed, so that a router that dies does not keep a slot from the others for long.
_LEASE_S = 6
_POLL_S = 0.02
_MAX_LAUNCH_WAIT_S = 2
_NO_CACHE = {"cache_prompt": False}


class _Props(msgspec.Struct):
    total_slots: int
    model_alias: str = ""
    media_marker: str = ""
    """It is drawn at random when the server starts."""


class _Slot(msgspec.Struct):
    id: int
    is_processing: bool = False
    n_prompt_tokens: int | None = None


def _left_s(request: EngineRequest) -> float:
    """A one-off request's lease is backdated, so that a flood of them displaces no live conversation."""
    return -LIVE_S if request.plan.one_off else 0


class _Overtaken(Exception):
    pass


@asynccontextmanager
async def _while_wanted(is_wanted: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
    """Around a job's start, which its turn must not wait for."""

    async def watch() -> None:
        with suppress(StoreUnavailable):
            await asyncio.sleep(_POLL_S)
            while await is_wanted():
                await asyncio.sleep(_POLL_S)
        block.reschedule(0)

    try:
        async with asyncio.timeout(None) as block:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if block.expired():
            raise _Overtaken from None
        raise


class StockAdapter:
    shares_state = False

    def __init__(self, target: Target) -> None:
        self._server = self.renderer = LlamaCpp(target.session, target.url, target.token)
        self._leases = SlotLeases(target.redis, target.name)
        self._guard, self._name = ScopeGuard(Scopes(target.redis, target.name)), ModelCheck(self._server)
        self._slots = 1
        self._lease_queue = asyncio.Lock()
        self._launch_queue = asyncio.Lock()

    async def status(self) -> Status:
        props = msgspec.json.decode(await self._server.read("/props"), type=_Props)
        self._slots = props.total_slots
        self._guard.booted(props.media_marker)
        return Status(model=props.model_alias, slots=props.total_slots)

    @allowing_no_output
    @continuing
    @asynccontextmanager
    async def decode(self, request: EngineRequest) -> AsyncIterator[EngineReply]:
        body = await for_generating(request, self._server)
        async with self._holding(request, await self._lease_for_turn(request)) as lease:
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
        while (lease := await self._take(request, is_job=True)) is None or not lease.granted:
            await asyncio.sleep(_POLL_S)
            if not await on_progress(request.held_tokens):
                return PrefillResult()
        with suppress(_Overtaken):
            async with self._holding(request, lease):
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
                async with _while_wanted(lambda: on_progress(request.held_tokens)), self._launching(request, lease):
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
            async with self._launching(request, lease):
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
        async with self._launching(request, lease):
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

    async def _take(self, request: EngineRequest, *, is_job: bool) -> SlotLease | None:
        plan = request.plan
        return await self._leases.take(plan.conversation, plan.parent, self._slots, _LEASE_S, is_job=is_job)

    async def _lease_for_turn(self, request: EngineRequest) -> SlotLease | None:
        """Without Redis there is no lease, and the server chooses."""
        with suppress(StoreUnavailable):
            while True:
                async with self._lease_queue:
                    while (lease := await self._take(request, is_job=False)) is None:
                        await asyncio.sleep(_POLL_S)
                if lease.granted:
                    return lease
                await asyncio.sleep(_POLL_S)
        return None

    @asynccontextmanager
    async def _holding(self, request: EngineRequest, lease: SlotLease | None) -> AsyncIterator[SlotLease | None]:
        if lease is None:
            yield None
            return
        renewing = asyncio.create_task(self._renew(lease))
        try:
            yield lease
        finally:
            renewing.cancel()
            with suppress(StoreUnavailable):
                await self._leases.lease(lease, _left_s(request))

    async def _renew(self, lease: SlotLease) -> None:
        while True:
            await asyncio.sleep(_LEASE_S / 3)
            with suppress(StoreUnavailable):
                await self._leases.lease(lease, _LEASE_S)

    @asynccontextmanager
    async def _launching(self, request: EngineRequest, lease: SlotLease | None) -> AsyncIterator[None]:
        """Around the start of a request: has the server bring back a conversation that is no longer in its slot.

        A named slot is loaded from the server's RAM cache only if it holds something unlike the request, so a
        one-token prompt goes first. With a unified KV cache, which is llama-server's default and which its API
        does not reveal, every start clears the idle slots. So requests start one at a time.
        """
        async with AsyncExitStack() as stack:
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_LAUNCH_WAIT_S):
                    await stack.enter_async_context(self._launch_queue)
            is_cleared = lease and (await self._when_idle(lease)).n_prompt_tokens == 0
            if lease and request.resumes and (not lease.kept or is_cleared):
                await self._server.read("/completion", {"prompt": [0], "id_slot": lease.slot, "n_predict": 0})
            yield

    async def _when_idle(self, lease: SlotLease) -> _Slot:
        """The server loads a named slot from its RAM cache even while that is busy, which ruins the request in it.

        A slot can be busy with no lease, as with a request's further choices.
        """
        with suppress(ServerError):  # It was started with --no-slots.
            while True:
                slots = msgspec.json.decode(await self._server.read("/slots"), type=list[_Slot])
                if not (own := next((one for one in slots if one.id == lease.slot), _Slot(lease.slot))).is_processing:
                    return own
                await asyncio.sleep(_POLL_S)
        return _Slot(lease.slot)
