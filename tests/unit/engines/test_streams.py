"""What the router keeps of a stream beside its reply. Only a hostile server would send these."""

import json
import sys
from unittest.mock import Mock

import msgspec
import pytest

from cairn_engines import sse
from cairn_engines.client import TooLarge
from cairn_engines.sglang.stream import SampledIds
from cairn_engines.vllm.stream import Stream


async def each(items):
    for item in items:
        yield item


def vllm_stream(*chunks):
    events = [sse.event(json.dumps(chunk).encode()) for chunk in chunks]
    return Stream(Mock(blocks=lambda _: each(events)), shows_token_ids=False)


async def test_a_handle_may_name_every_block_of_the_longest_prompt_and_little_more():
    blocks = [list(range(2**20 // 16))] * 8
    stream = vllm_stream({"kv_transfer_params": {"remote_block_ids": blocks}}, {"kv_transfer_params": None})
    await stream.drain()
    assert stream.handle == {"remote_block_ids": blocks}
    with pytest.raises(TooLarge, match="handle is over the limit of 32 MiB"):
        await vllm_stream({"kv_transfer_params": {"x": [{}] * 550_000}}).drain()


async def test_the_chunks_that_were_read_ahead_are_let_go_once_passed_on():
    stream = vllm_stream({"x": "first"}, {"x": "second"}, {"x": "third"})
    await stream.begin()
    events = stream.events()
    first, fresh = await anext(events), bytes(20)
    await anext(events)
    assert (json.loads(first), sys.getrefcount(first)) == ({"x": "first"}, sys.getrefcount(fresh))


@pytest.mark.parametrize("token", [-1, 2**32, 10**4000], ids=["negative", "33 bits", "4,000 digits"])
async def test_a_sampled_token_has_32_bits(token):
    with pytest.raises(msgspec.ValidationError):
        await vllm_stream({"choices": [{"token_ids": [token]}]}).drain()
    with pytest.raises(msgspec.ValidationError):
        await anext(SampledIds({}).taken_from(each([b'{"sglext": {"output_ids": [[%d]]}}' % token])))
