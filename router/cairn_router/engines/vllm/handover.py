"""A hand-over: one server computes a prompt, and another reads its state over NIXL.

A handle names blocks of memory, and nothing ties them to a prompt: with any other tokens, vLLM answers 200, gives
the wrong answer, and caches the wrong state. So a handle never leaves this module. It is made for the tokens of
one call, sent once with that call, and never stored.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp

from cairn_prompt import Json
from cairn_router.engines.vllm.prompt import HANDLE_FIELD, Call, read_as
from cairn_router.engines.vllm.server import VllmServer
from cairn_router.engines.vllm.stream import Stream, with_token_ids
from cairn_worker.client import FAILURES, ServerError
from cairn_worker.wire import COMPLETIONS_PATH

log = logging.getLogger(__name__)

# vLLM frees a handle's blocks when it has not heard from their reader for 30 s. The reader is not told.
_SURE_LEASE_S = 20
# vLLM sends a stream's headers before its engine has the request, which it needs in order to free the blocks.
_ARRIVAL_S = 1

_detached: set[asyncio.Task[None]] = set()


@dataclass(frozen=True)
class Received:
    stream: Stream
    cached_tokens: int
    """Those that the source did not have to compute."""
    compute_s: float
    transfer_s: float


@asynccontextmanager
async def hand_over(
    source: VllmServer, compute: Call, target: VllmServer, call: Call, team: str
) -> AsyncIterator[Received]:
    """Enters once the target has output. Until then, a failure has shown the client nothing."""
    assert compute.tokens == call.tokens
    started_at, before = time.monotonic(), source.gauges
    async with source.while_answering():
        reply = await source.call(compute.path, compute.with_handle({"do_remote_decode": True}) | source.salt(team))
    handle, computed_at = reply.get(HANDLE_FIELD), time.monotonic()
    if not handle:
        raise ServerError(502, f"{source.url} gave no transfer handle.")
    if (read_as(reply) or compute.tokens) != compute.tokens:
        _detach(_release(handle, target))
        raise ServerError(502, f"{source.url} renders the request otherwise than {target.url}.")

    sending = asyncio.create_task(_send(handle, target, call, team))
    try:
        async with source.while_answering():
            stream = Stream(await asyncio.shield(sending), shows_token_ids=bool(call.body.get("return_token_ids")))
            tokens = await stream.begin()
    except BaseException:
        _detach(_hang_up(sending))
        raise
    waited_s = time.monotonic() - computed_at
    async with stream.response:
        late = waited_s > _SURE_LEASE_S
        if tokens != call.tokens or (late and await _may_have_expired(source, before.expired_handles)):
            await target.flush()
            raise ServerError(502, f"{target.url} may have read the wrong state, so its cache is no longer used.")
        # The wait includes the target's queue, which its own measure of transfers does not.
        transfer_s = min(waited_s, target.seconds_per_transfer or waited_s)
        yield Received(stream, handle.get("remote_prefill_cached_tokens") or 0, computed_at - started_at, transfer_s)
    if stream.handle:
        _detach(_release(stream.handle, source))


async def _send(handle: Json, target: VllmServer, call: Call, team: str) -> aiohttp.ClientResponse:
    try:
        return await target.open(call.path, with_token_ids(call.with_handle(handle)) | target.salt(team))
    except FAILURES:
        _detach(_release(handle, target))
        raise


async def _hang_up(sending: asyncio.Task[aiohttp.ClientResponse]) -> None:
    """A target frees the source's blocks when its request is aborted, so the request has to get there first."""
    with suppress(*FAILURES):
        async with asyncio.timeout(_SURE_LEASE_S), await sending:
            await asyncio.sleep(_ARRIVAL_S)


async def _release(handle: Json, peer: VllmServer) -> None:
    """vLLM has no route for this. But a server that refuses a request frees the blocks of the handle that came with it.

    The handle's own server cannot. If the peer is down too, the blocks are freed when their lease ends.
    """
    unread = handle | {"do_remote_prefill": True, "do_remote_decode": False}
    with suppress(*FAILURES):
        async with asyncio.timeout(_SURE_LEASE_S):
            await peer.read(COMPLETIONS_PATH, {"model": "(releasing blocks)", "prompt": [0], HANDLE_FIELD: unread})


async def _may_have_expired(source: VllmServer, expired_before: float) -> bool:
    with suppress(*FAILURES):
        async with source.while_answering():
            return (await source.read_gauges()).expired_handles != expired_before
    return True


def _detach(work: Coroutine[None, None, None]) -> None:
    """It outlives the request that started it."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
