"""A decode server that takes requests and never answers, while its probes pass. A real one cannot be made to."""

import asyncio
from contextlib import nullcontext
from unittest.mock import AsyncMock, Mock

import pytest

from cairn_engines.client import ConnectionFailed, ServerError
from cairn_engines.tokens import Tokens
from cairn_engines.vllm.detached import MAX_BYTES, Detached
from cairn_engines.vllm.metrics import Metrics
from cairn_engines.vllm.prompt import Prompt
from cairn_engines.vllm.transfer import KvTransfer
from cairn_engines.wire import COMPLETIONS_PATH, Plan, PrefillOffer

HANDLE = b'{"kv_transfer_params": {"remote_block_ids": [1]}}'


def server(**calls):
    return Mock(metrics=Metrics(), detached=Detached(), salt=lambda _: {}, while_answering=nullcontext, **calls)


async def send(prefill, decode, text=""):
    prompt = Prompt(COMPLETIONS_PATH, {"model": "m", "prompt": text}, Tokens.of([1, 2]), exact=True)
    plan = Plan("team", "c", handover=PrefillOffer("", "", 1))
    async with asyncio.timeout(0.05), KvTransfer(prompt, plan, decode, prefill, []).to(prompt.whole(10)):
        pass


async def test_no_hand_over_begins_while_too_many_that_were_left_are_unanswered():
    thawed = asyncio.Event()

    async def unanswered(*_):
        await thawed.wait()
        raise ConnectionFailed

    prefill, decode = server(read=AsyncMock(return_value=HANDLE)), server(open=unanswered, read=AsyncMock())
    for _ in range(4):
        with pytest.raises(TimeoutError):
            await send(prefill, decode, "a" * (MAX_BYTES // 3))
    assert prefill.read.await_count == 2
    thawed.set()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    assert not decode.detached.is_full


@pytest.mark.parametrize(("prefills", "computed"), [([HANDLE], True), (ConnectionFailed, False)])
async def test_a_refusal_says_whether_the_prefill_server_had_computed_its_prompt(prefills, computed):
    decode = server(open=AsyncMock(side_effect=[ServerError(400, "No.") for _ in range(2)]), read=AsyncMock())
    with pytest.raises(ServerError) as refusal:
        await send(server(read=AsyncMock(side_effect=prefills)), decode)
    assert refusal.value.after_prefill == computed
