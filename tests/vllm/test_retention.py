"""What a server keeps of a reply is learned by trying. With a sliding window it keeps nothing, unannounced."""

import asyncio

import pytest

from cairn_engines.client import Client, new_session
from cairn_engines.retention import CacheTest, Retention
from tests.rigs.agent import FRAME, words
from tests.rigs.vllm.agent import ROUNDING, THOUGHT, distance, from_nothing, probe, waited
from tests.rigs.vllm.servers import TOKEN, UNIT


async def learned(server, model):
    async with new_session() as session:
        test = CacheTest(Client(session, server.url, TOKEN), {"model": model}, "its flag")
        retention = Retention(server.url, lambda: test.keeps_replies(UNIT))
        await retention.learn(run=1)
        await retention._trying
        return retention


@pytest.mark.only("dense", "hybrid", "sliding")
def test_only_the_dense_model_keeps_its_replies(pair):
    retention = asyncio.run(learned(pair.decode, "scripted"))
    assert (retention.keeps_replies, retention.note) == (pair.kind == "dense", "")


@pytest.mark.only("dense")
def test_a_test_that_fails_says_what_is_off(pair):
    retention = asyncio.run(learned(pair.decode, "another"))
    assert not retention.keeps_replies
    assert retention.note.startswith("Its replies are prefilled again, because a test of its prefix cache failed")


@pytest.mark.only("sliding")
@pytest.mark.parametrize("result_tokens", [60, 600], ids=["on decode", "through prefill"])
def test_with_a_sliding_window_no_turn_waits_for_a_long_reply(pair, router, result_tokens):
    agent = pair.agent(router, 800)
    agent.thought = " ".join([THOUGHT] * 16)
    before = agent.say(call=True)
    for call in (True, False):
        pair.settled()
        step = agent.give_result(result_tokens, call=call)
        assert step.prompt_tokens - before.prompt_tokens - result_tokens > 300  # The reply is longer than the window.
        assert (step.cause, bool(step.prefill_worker)) == ("hit", result_tokens == 600)
        assert step.waited <= result_tokens + FRAME + UNIT
        before = step
    pair.settled()
    agent.messages.append({"role": "user", "content": words(40)})
    response = probe(agent)
    assert response.headers["x-cairn-cache"] == "hit"
    assert waited(response) <= 40 + FRAME + UNIT
    pair.assert_right(agent, response)

    # The comparison would notice wrong state from before the window.
    agent.messages[0]["content"] = words(800)
    assert distance(response, from_nothing(pair.decode, agent, probe(agent))) > 10 * ROUNDING
