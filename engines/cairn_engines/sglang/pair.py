"""A request through a prefill and a decode server.

Both get it at once, and each waits for the other, for 300 s if that has failed. Nothing compares their prompts: with
different ones, decode answers 200 from the wrong state. So both get one body, and whichever fails ends the other.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from cairn_engines import sse
from cairn_engines.adapter import streamed
from cairn_engines.client import FAILURES, MAX_BODY_BYTES, Response, ServerError, parsable
from cairn_engines.sglang.prompt import Call
from cairn_engines.sglang.server import SglangServer
from cairn_engines.wire import Count, Report, TokenCounts
from cairn_prompt import Json

_LOST_PREFILL = "Lost connection with prefill instance"


class _Usage(TokenCounts):
    prompt_tokens: Count


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Prefilled(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


async def prefill(server: SglangServer, path: str, body: Json, max_bytes: int = MAX_BODY_BYTES) -> Report:
    """The one token that it generates is not for the client."""
    started_at = time.monotonic()
    unstreamed = body | server.placement | {"stream": False, "stream_options": None}
    async with await server.open(path, unstreamed, max_bytes=max_bytes) as response:
        reply = msgspec.json.decode(parsable(await response.read(max_bytes)), type=_Prefilled)
    if any(choice.finish_reason == "abort" for choice in reply.choices):
        raise ServerError(502, "It gave up on the prompt.")
    return Report(reply.usage.cached_tokens, reply.usage.prompt_tokens, compute_s=time.monotonic() - started_at)


@dataclass(frozen=True)
class Started:
    response: Response
    events: sse.Events
    report: Report


@dataclass(frozen=True)
class Pair:
    prefill: SglangServer
    decode: SglangServer
    on_decode_failure: Callable[[], None]
    max_bytes: int
    """Of one answer or event. A request's choices share the limit that one reply has."""

    async def begin(self, call: Call, stack: AsyncExitStack) -> Started:
        """Returns once decode has output. Its response stays open for as long as the stack does."""
        room = {
            "bootstrap_host": self.prefill.host,
            "bootstrap_port": self.prefill.settings.disaggregation_bootstrap_port,
            "bootstrap_room": 1 + secrets.randbelow(2**63 - 1),
            "disagg_prefill_dp_rank": self.prefill.rank,
        }
        body = call.body | room
        self.decode.watchdog.asked()
        report, (response, events) = await together(
            prefill(self.prefill, call.path, body, self.max_bytes), self._open(call.path, body, stack)
        )
        report.transferred_tokens = report.prompt_tokens or 0
        return Started(response, events, report)

    async def check_rendering(self, call: Call) -> None:
        """For a chat that each of the two renders for itself."""
        try:
            if not call.tokens.same_as(await self.decode.render_chat(call.body)):
                raise ServerError(502, f"It renders the request otherwise than {self.prefill.url}.")
        except FAILURES:
            self.on_decode_failure()
            raise

    async def _open(self, path: str, body: Json, stack: AsyncExitStack) -> tuple[Response, sse.Events]:
        try:
            await self.decode.names.confirm(body["model"])
            response = await self.decode.open(path, streamed(body) | self.decode.placement, max_bytes=self.max_bytes)
            events = sse.Events(await stack.enter_async_context(response), self.max_bytes)
            if not (first := await events.peek(1)) or first[0] == sse.DONE:
                raise ServerError(502, "Its stream ended before the reply began.")
            if msgspec.json.decode(first[0], type=Json).get("error"):
                raise ServerError.in_stream(first[0])
        except FAILURES as error:
            if _LOST_PREFILL in str(error):  # Its heartbeat has noticed before the router's probes.
                raise TimeoutError from error
            self.on_decode_failure()
            raise
        return response, events


async def together(*calls: Coroutine[None, None, Any]) -> list[Any]:
    """As `asyncio.gather`, but the first to fail cancels the rest, which closes their connections."""
    tasks = list(map(asyncio.create_task, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        del task, tasks  # They hold the error, whose traceback has this frame and the request.
