"""Cairn's own llama.cpp worker. It renders once, and then carries out the router's plan with exact counts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from cairn_engines import wire
from cairn_engines.adapter import EngineReply, EngineRequest, OnProgress
from cairn_engines.client import Client
from cairn_engines.interface import Target
from cairn_engines.llamacpp.body import for_generating
from cairn_engines.llamacpp.continuation import continuing
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.llamacpp.usage import counting_all_replies
from cairn_engines.no_output import allowing_no_output


async def worker_status(client: Client) -> wire.Status:
    return msgspec.json.decode(await client.read(wire.STATUS_PATH), type=wire.Status)


class WorkerAdapter:
    shares_state = True

    def __init__(self, target: Target) -> None:
        self._client, self.renderer = target.client(), LlamaCpp(target.session, target.url, target.token)

    async def status(self) -> wire.Status:
        return await worker_status(self._client)

    @allowing_no_output
    @continuing
    @counting_all_replies
    @asynccontextmanager
    async def decode(self, request: EngineRequest) -> AsyncIterator[EngineReply]:
        body = await for_generating(request, self._client)
        async with await self._client.open(request.path, body, _plan_header(request)) as response:
            yield EngineReply(
                response, msgspec.json.decode(response.headers.get(wire.REPORT_HEADER, ""), type=wire.Report)
            )

    async def prefill_ahead(self, request: EngineRequest, on_progress: OnProgress) -> wire.PrefillResult:
        async with await self._client.open(wire.AHEAD_PATH, request.body, _plan_header(request)) as response:
            return msgspec.json.decode(await response.read(), type=wire.PrefillResult)


def _plan_header(request: EngineRequest) -> dict[str, str]:
    return {wire.PLAN_HEADER: msgspec.json.encode(request.plan).decode()}
