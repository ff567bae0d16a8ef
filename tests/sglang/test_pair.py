"""A real prefill/decode pair, whose state moves over NIXL."""

import uuid

import openai
import pytest
import requests

from tests.rigs.agent import FRAME, Agent, sdk, words
from tests.rigs.script import ANSWER_TOKENS, REASONING_TOKENS

ROUNDING = 0.001
_OFF_SCRIPT = {"logit_bias": {"30000": 100}, "max_tokens": 8, "temperature": 0, "logprobs": True, "top_logprobs": 5}


def probe(agent, **headers):
    """Holds the model to a token that is off its script, after which its logits depend on all of the context."""
    body = agent.request(**_OFF_SCRIPT, return_input_ids_in_sglext=True) | {"logit_bias": {"30000": 100}}
    response = requests.post(f"{agent.url}/v1/chat/completions", json=body, headers=headers, timeout=300)
    assert response.ok, response.text
    return response


def distance(one, other):
    ours, theirs = (
        [
            top["logprob"]
            for token in response.json()["choices"][0]["logprobs"]["content"]
            for top in token["top_logprobs"]
        ]
        for response in (one, other)
    )
    assert len(ours) == 40
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def cold(agent):
    return probe(agent, **{"x-cairn-cold": "1"})


def waited(response):
    usage = response.json()["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def test_the_answer_is_a_cold_runs_after_stripped_reasoning_a_retry_and_an_edit(pair):
    agent = Agent(pair.router.url, words(600))
    first = agent.say(call=True)
    assert (first.prefill_worker, first.worker) == tuple(one.url[7:] for one in (pair.prefill, pair.decode))
    agent.give_result(300)
    pair.settled()

    agent.messages.append({"role": "user", "content": words(40)})
    computed, stripped = pair.prefill.computed(), probe(agent)
    assert stripped.headers["x-cairn-cache"] == "hit"
    assert waited(stripped) <= 40 + FRAME + pair.unit
    assert waited(stripped) <= pair.prefill.computed() - computed
    from_nothing = cold(agent)
    assert waited(from_nothing) == stripped.json()["usage"]["prompt_tokens"]
    assert distance(stripped, from_nothing) < ROUNDING

    retried = probe(agent)
    assert waited(retried) <= 40 + FRAME + pair.unit
    assert distance(retried, from_nothing) < ROUNDING

    agent.messages[3]["content"] = words(300)
    edited = probe(agent)
    assert edited.headers["x-cairn-cache"] == "history-edited"
    assert distance(edited, cold(agent)) < ROUNDING
    assert distance(edited, from_nothing) > 10 * ROUNDING, "the comparison would notice wrong state"


def test_a_reply_goes_back_in_the_tokens_that_were_sampled(running):
    pair = running("dense")
    agent, preserve = Agent(pair.router.url), {"chat_template_kwargs": {"preserve_thinking": True}}
    agent.say(drift=True, extra_body=preserve)
    agent.messages.append({"role": "user", "content": words(10)})
    body = agent.request(max_tokens=1, return_input_ids_in_sglext=True, **preserve)
    sent = requests.post(f"{agent.url}/v1/chat/completions", json=body).json()["sglext"]["input_ids"]
    rendered = pair.prefill.post("/tokenize", body).json()["tokens"]
    assert sent != rendered
    assert len({pair.prefill.post("/detokenize", {"tokens": ids}).text for ids in (sent, rendered)}) == 1


def test_a_turn_that_comes_during_prefill_ahead_computes_nothing_twice(running):
    pair = running("dense")
    agent = Agent(pair.router.url)
    agent.say(call=True)
    agent.give_result(3000)
    before = pair.prefill.computed()
    step = agent.say(40, max_tokens=1)
    assert step.waited > 40 + FRAME, "the client is told of what it waited for"
    assert pair.settled() - pair.decode.computed() - before < 1.2 * 3000


def test_choices_and_prompts_each_get_a_reply_of_their_own(running):
    pair = running("dense")
    client, prompts = sdk(pair.router.url), [words(30), words(50)]
    asked = {"model": "scripted", "max_tokens": 5, "temperature": 0}
    alone = [client.completions.create(**asked, prompt=prompt) for prompt in prompts]
    together = client.completions.create(**asked, prompt=prompts, n=2)
    assert [one.text for one in together.choices] == [reply.choices[0].text for reply in alone for _ in range(2)]
    assert together.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    assert together.usage.completion_tokens == 20

    agent = Agent(pair.router.url)
    agent.messages.append({"role": "user", "content": words(10)})
    with client.chat.completions.stream(**agent.request(n=3), stream_options={"include_usage": True}) as stream:
        ids = {event.chunk.id for event in stream if event.type == "chunk"}
        reply = stream.get_final_completion()
    assert (len(ids), [one.finish_reason for one in reply.choices]) == (1, ["stop"] * 3)
    assert len({one.message.content for one in reply.choices}) == 1
    assert reply.usage.completion_tokens > 3 * (REASONING_TOKENS + ANSWER_TOKENS)


def test_a_request_may_ask_for_more_output_than_there_is_room(running):
    agent = Agent(running("dense").router.url)
    agent.say(max_tokens=10**6)
    assert agent.messages[-1]["content"].lstrip().startswith("Here")


def test_a_message_that_is_continued_is_rendered_alike_by_both(running):
    messages = [{"role": "user", "content": str(uuid.uuid4())}, {"role": "assistant", "content": "Here"}]
    reply = sdk(running("dense").router.url).chat.completions.create(
        model="scripted", messages=messages, max_tokens=3, extra_body={"continue_final_message": True}
    )
    assert reply.usage.completion_tokens == 3


def test_what_a_pair_cannot_give_is_refused(running):
    with pytest.raises(openai.BadRequestError, match="echo"):
        sdk(running("dense").router.url).completions.create(model="scripted", prompt="Hello", echo=True, logprobs=1)
    padded = [{"role": "user", "content": "Hello", "padding": "x" * 2**20}]
    with pytest.raises(openai.BadRequestError, match="together they exceed 64 MiB"):
        sdk(running("dense").router.url).chat.completions.create(model="scripted", messages=padded, n=128)
