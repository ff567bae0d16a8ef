"""The slots of a stock llama.cpp server.

Left to itself, it gives a request the idle slot with the most similar prompt. Conversations that share a system
prompt then overwrite each other, so the router leases each conversation a slot of its own.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec

from cairn_engines.adapter import EngineRequest
from cairn_engines.client import ServerError
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.wire import LIVE_S
from cairn_store.connection import StoreUnavailable
from cairn_store.slot_leases import SlotLease, SlotLeases

# Short, and renewed, so that a router that dies does not keep a slot from the others for long.
_LEASE_S = 6
POLL_S = 0.02
_MAX_LAUNCH_WAIT_S = 2


class _Slot(msgspec.Struct):
    id: int
    is_processing: bool = False
    n_prompt_tokens: int | None = None


def _left_s(request: EngineRequest) -> float:
    """A one-off request's lease is backdated, so that a flood of them displaces no live conversation."""
    return -LIVE_S if request.plan.one_off else 0


class Slots:
    def __init__(self, server: LlamaCpp, leases: SlotLeases) -> None:
        self._server, self._leases = server, leases
        self.count = 1
        self._lease_queue, self._launch_queue = asyncio.Lock(), asyncio.Lock()

    async def take(self, request: EngineRequest, *, is_job: bool) -> SlotLease | None:
        plan = request.plan
        return await self._leases.take(plan.conversation, plan.parent, self.count, _LEASE_S, is_job=is_job)

    async def lease_for_turn(self, request: EngineRequest) -> SlotLease | None:
        """Without Redis there is no lease, and the server chooses."""
        with suppress(StoreUnavailable):
            while True:
                async with self._lease_queue:
                    while (lease := await self.take(request, is_job=False)) is None:
                        await asyncio.sleep(POLL_S)
                if lease.granted:
                    return lease
                await asyncio.sleep(POLL_S)
        return None

    @asynccontextmanager
    async def holding(self, request: EngineRequest, lease: SlotLease | None) -> AsyncIterator[SlotLease | None]:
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
    async def launching(self, request: EngineRequest, lease: SlotLease | None) -> AsyncIterator[None]:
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
                await asyncio.sleep(POLL_S)
        return _Slot(lease.slot)
