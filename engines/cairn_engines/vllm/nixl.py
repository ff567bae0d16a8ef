"""A hand-over: one server computes a prompt, and another reads its state over NIXL.

A handle names blocks of memory, and nothing ties them to a prompt: with any other tokens, vLLM answers 200, gives
the wrong answer, and caches the wrong state. So a handle never leaves this module. It is made for the tokens of
one call, sent once with that call, and never stored.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import msgspec

from cairn_engines.client import FAILURES, ConnectionFailed, Response, ServerError
from cairn_engines.tokens import split_tokens
from cairn_engines.vllm.prompt import HANDLE_FIELD, Call
from cairn_engines.vllm.server import VllmServer
from cairn_engines.vllm.stream import Stream, pop_handle, with_token_ids
from cairn_engines.wire import COMPLETIONS_PATH, Count
from cairn_prompt import Json

# vLLM frees a handle's blocks when it has not heard from their reader for 30 s. The reader is not told.
_SURE_LEASE_S = 20
# vLLM sends a stream's headers before its engine has the request, which it needs in order to free the blocks.
_ARRIVAL_S = 1
_MAX_SENDING_S = 600


@dataclass(frozen=True)
class Received:
    stream: Stream
    cached_tokens: int
    """Those that the source did not have to compute."""
    compute_s: float
    transfer_s: float


@dataclass(frozen=True)
class _Handle:
    fields: Json
    source: VllmServer
    target: VllmServer
    expired_before: float
    made_at: float = field(default_factory=time.monotonic)

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.made_at

    async def send(self, call: Call, tenant: str) -> Response:
        return await self.target.open(
            call.path, with_token_ids(call.with_handle(self.fields)) | self.target.salt(tenant)
        )

    async def flush_if_wrong(self, *, misread: bool = False) -> bool:
        if wrong := misread or await self._may_be_stale():
            await self.target.flush()
        return wrong

    async def _may_be_stale(self) -> bool:
        if self.age_s < _SURE_LEASE_S:
            return False
        with suppress(*FAILURES):
            async with self.source.while_answering():
                return (await self.source.read_metrics()).expired_handles != self.expired_before
        return True

    async def give_up(self, sending: asyncio.Task[Response]) -> None:
        """Freeing blocks that the target may yet read would be worse than leaving them, so the target is aborted."""
        try:
            async with asyncio.timeout(_MAX_SENDING_S), await sending as response:
                async with asyncio.timeout(_ARRIVAL_S if self.age_s < _SURE_LEASE_S else 0):
                    await Stream(response, shows_token_ids=False).begin()
        except TimeoutError:
            pass
        except FAILURES:
            # The target has ended the request itself, perhaps before its engine saw the handle.
            await _release(self.fields, self.target)
        await self.flush_if_wrong()


@asynccontextmanager
async def hand_over(
    source: VllmServer, compute: Call, target: VllmServer, call: Call, tenant: str
) -> AsyncIterator[Received]:
    """Enters once the target has output. Until then, a failure has shown the client nothing."""
    assert compute.tokens.same_as(call.tokens)
    started_at = time.monotonic()
    handle = await _compute(source, compute, target, tenant)
    stream, misread = await _deliver(handle, call, tenant)
    # The wait includes the target's queue, which its own measure of transfers does not.
    transfer_s = min(handle.age_s, target.seconds_per_transfer or math.inf)
    async with stream.response:
        if await asyncio.shield(handle.flush_if_wrong(misread=misread)):
            raise ServerError(502, f"{target.url} may have read the wrong state.")
        cached_tokens = msgspec.convert(handle.fields.get("remote_prefill_cached_tokens") or 0, Count)
        yield Received(stream, cached_tokens, handle.made_at - started_at, transfer_s)
    if stream.handle:
        source.detached.start(_release(stream.handle, source), stream.handle)


async def _compute(source: VllmServer, call: Call, target: VllmServer, tenant: str) -> _Handle:
    async with source.while_answering():
        page = await source.read(call.path, call.with_handle({"do_remote_decode": True}) | source.salt(tenant))
    tokens, reply = split_tokens(page)
    if not (fields := pop_handle(msgspec.json.decode(reply, type=Json))):
        raise ServerError(502, f"{source.url} gave no transfer handle.")
    if tokens is not None and not call.tokens.same_as(tokens):
        target.detached.start(_release(fields, target), fields)
        raise ServerError(502, f"{source.url} renders the request otherwise than {target.url}.")
    return _Handle(fields, source, target, source.metrics.expired_handles)


async def _deliver(handle: _Handle, call: Call, tenant: str) -> tuple[Stream, bool]:
    """With whether the target has read the prompt as other tokens."""
    sending = asyncio.create_task(handle.send(call, tenant))
    try:
        async with handle.source.while_answering():
            stream = Stream(await asyncio.shield(sending), shows_token_ids=bool(call.body.get("return_token_ids")))
            return stream, not call.tokens.same_as(await stream.begin())
    except BaseException as error:
        handle.target.detached.start(handle.give_up(sending), [call, handle.fields])
        if isinstance(error, ServerError):  # The source was given the prompt without the sampling settings.
            error.after_prefill = error.status == 400
        if isinstance(error, ServerError | ConnectionFailed):
            await handle.flush_if_wrong()  # The caller goes on to use the target's cache.
        raise


async def _release(handle: Json, peer: VllmServer) -> None:
    """vLLM has no route for this. But a server that refuses a request frees the blocks of the handle that came with it.

    The handle's own server cannot. If the peer is down too, the blocks are freed when their lease ends.
    """
    unread = handle | {"do_remote_prefill": True, "do_remote_decode": False}
    with suppress(*FAILURES):
        async with asyncio.timeout(_SURE_LEASE_S):
            await peer.read(COMPLETIONS_PATH, {"model": "(releasing blocks)", "prompt": [0], HANDLE_FIELD: unread})
