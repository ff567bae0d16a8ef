import msgspec
import pytest

from cairn_engines.sglang.choices import each_choice, merged
from cairn_engines.sglang.prompt import Call
from cairn_engines.tokens import Tokens
from cairn_prompt.bounded_json import memory_bytes


async def stream(usage):
    yield msgspec.json.encode({"usage": usage})
    yield msgspec.json.encode({"choices": [{"delta": {"content": "a"}}]})


async def test_only_the_counts_of_each_choices_usage_are_kept():
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "padding": [{}] * 10_000}
    events = merged([stream(usage), stream(usage)], 2)
    await anext(events)
    assert memory_bytes(events.ag_frame.f_locals["usages"]) < 10_000
    *_, last = [msgspec.json.decode(one) async for one in events]
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (10, 4)


async def test_a_count_that_is_no_number_is_the_workers_failure():
    with pytest.raises(msgspec.ValidationError):
        await anext(merged([stream({"prompt_tokens": "ten"})], 1))


def test_the_copies_and_connections_for_all_choices_and_both_halves_are_reserved():
    reserved = []
    assert len(each_choice([Call("", {"n": 8, "prompt": "a" * 10_000}, Tokens.of([1]))], reserved.append)) == 8
    assert sum(reserved) == pytest.approx(16 * (10_000 + 32 * 2**10), rel=0.01)
