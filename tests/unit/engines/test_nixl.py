"""A decode server that takes requests and never answers, while its probes pass. A real one cannot be made to."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace as Stub

import pytest

from cairn_engines.client import ConnectionFailed, ServerError
from cairn_engines.tokens import Tokens
from cairn_engines.vllm.detached import MAX_BYTES, Detached
from cairn_engines.vllm.nixl import hand_over
from cairn_engines.vllm.prompt import Call


async def test_no_hand_over_begins_while_too_many_that_were_left_are_unanswered():
    thawed = asyncio.Event()

    async def read(*_):
        return b'{"kv_transfer_params": {"remote_block_ids": [1]}}'

    async def unanswered(*_):
        await thawed.wait()
        raise ConnectionFailed

    def server():
        calls = {"read": read, "open": unanswered, "salt": lambda _: {}, "while_answering": nullcontext}
        return Stub(metrics=Stub(expired_handles=0), detached=Detached(), **calls)

    async def leave():
        async with asyncio.timeout(0.01), hand_over(source, call, target, call, "team"):
            pass

    source, target, call = server(), server(), Call("", {"prompt": "a" * (MAX_BYTES // 3)}, Tokens.of([1]))
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await leave()
    with pytest.raises(ServerError, match="still unanswered"):
        await leave()
    thawed.set()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert not target.detached.is_full
