"""What clients send, and what they get back."""

import anthropic
import openai
import pytest
import requests

from tests.rigs.agent import FRAME, Agent, sdk, words
from tests.rigs.projector import image
from tests.rigs.tap import tap
from tests.rigs.vllm.agent import ROUNDING, distance, probe, waited
from tests.rigs.vllm.servers import UNIT, route_over


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_refused_before_any_server_starts(pair, stream):
    with tap(pair.decode) as decode, tap(pair.prefill) as prefill, pair.route(decode, prefill) as router:
        with pytest.raises(openai.BadRequestError) as refusal:
            pair.agent(router).say(17000, stream=stream)
        assert refusal.value.code == "context_length_exceeded"
        assert decode.bodies == prefill.bodies == []


def test_more_output_than_there_is_room_for_may_be_asked(pair, router):
    agent = pair.agent(router)
    agent.say(max_tokens=100_000)
    assert agent.messages[-1]["content"]


@pytest.mark.only("dense")
@pytest.mark.parametrize("restore", [True, False])
def test_a_reply_that_would_tokenise_differently_is_not_computed_again(pair, restore):
    kept = {"chat_template_kwargs": {"preserve_thinking": True}}
    with route_over([pair.decode], (), "--history=preserve", *([] if restore else ["--no-restore"])) as router:
        agent = pair.agent(router)
        before = pair.settled()
        first = agent.say(drift=True)
        second = agent.say(drift=True)
        third = agent.say()
        computed = pair.settled() - before
        rendered = pair.decode.post("/tokenize", Agent.request(agent, messages=agent.messages[:-1]) | kept).json()
        dump = [router.redis().get(key) for key in router.redis().keys("cairn:v1:trail:*")]
    assert dump
    if not restore:
        assert third.prompt_tokens == rendered["count"]
        assert not any("tokens" in record for record in dump)
        return
    assert third.prompt_tokens > rendered["count"]
    assert max(second.waited, third.waited) <= 40 + FRAME + UNIT
    assert computed <= first.waited + second.waited + third.waited + 3 * UNIT


@pytest.mark.only("hybrid")
def test_an_image_keeps_its_worker_and_another_image_never_gets_its_state(pair):
    def looking(shade):
        content = [{"type": "text", "text": "Look."}, image(shade), {"type": "text", "text": caption}]
        return {"role": "user", "content": content}

    caption = words(40)
    with route_over([pair.prefill, pair.decode]) as router:
        agent = pair.agent(router, 300)
        first = agent.say()
        pair.settled()
        agent.messages.append(looking(10))
        seen = probe(agent)
        shown = agent.ask()
        assert (seen.headers["x-cairn-worker"], seen.headers["x-cairn-cache"]) == (first.worker, "hit")
        assert waited(seen) <= 50 + FRAME + UNIT
        pair.settled()
        after = agent.say()
        assert shown.worker == after.worker == first.worker
        assert after.waited <= 40 + FRAME + UNIT

        agent.messages[3:] = [looking(240)]
        other = probe(agent)
        assert waited(other) >= 44
        assert distance(other, seen) > 100 * ROUNDING
        pair.assert_right(agent, other)


@pytest.mark.only("hybrid")
def test_a_prompt_with_an_image_is_handed_over(pair, router):
    agent = pair.agent(router)
    agent.messages.append({"role": "user", "content": [{"type": "text", "text": words(600)}, image(99)]})
    response = probe(agent)
    assert "x-cairn-prefill-worker" in response.headers
    pair.assert_right(agent, response)


@pytest.mark.only("hybrid")
def test_a_text_part_with_a_null_image_is_handed_over_as_vllm_reads_it(pair, router):
    agent = pair.agent(router)
    agent.say(drift=True)
    agent.messages.append({"role": "user", "content": [{"type": "text", "text": words(600), "image_url": None}]})
    response = probe(agent)
    assert "x-cairn-prefill-worker" in response.headers
    pair.assert_right(agent, response)


@pytest.mark.only("hybrid")
def test_clients_neither_choose_a_salt_nor_see_what_is_for_the_router(pair):
    with tap(pair.decode) as decode, pair.route(decode) as router:
        agent = pair.agent(router, 600)
        agent.messages.append({"role": "user", "content": "Hello."})
        body = agent.request(stream=True, max_tokens=3, cache_salt="mine")
        text = requests.post(f"{router.url}/v1/chat/completions", json=body).text
        asked = requests.post(f"{router.url}/v1/chat/completions", json=body | {"return_token_ids": True}).text
    assert "[DONE]" in text
    assert "token_ids" not in text
    assert "kv_transfer" not in text + asked
    assert '"prompt_token_ids":[1,' in asked
    [salt] = {body["cache_salt"] for body in decode.bodies}
    assert salt != "mine"


@pytest.mark.only("hybrid")
def test_the_other_shapes_of_a_request(pair, router):
    client, messages = sdk(router.url), [{"role": "user", "content": words(600)}]
    two = client.chat.completions.create(model="scripted", messages=messages, n=2, max_tokens=3)
    assert [choice.message.reasoning[:3] for choice in two.choices] == ["Let", "Let"]

    text = words(600) + "\n"
    raw = client.completions.with_raw_response.create(model="scripted", prompt=text, max_tokens=2, temperature=0)
    assert "x-cairn-prefill-worker" in raw.headers
    assert raw.parse().choices[0].text.startswith("Let")
    for prompt, fields in (([text, text], {}), ([198], {}), (text, {"echo": True, "logprobs": 1})):
        assert (
            "Let" in client.completions.create(model="scripted", prompt=prompt, max_tokens=1, **fields).choices[0].text
        )

    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(model="scripted", messages=messages, temperature=-1)


@pytest.mark.only("hybrid")
def test_the_other_dialects(pair, router):
    claude = anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0).messages
    hello = {"role": "user", "content": words(600)}
    [block] = claude.create(model="scripted", messages=[hello], max_tokens=2, thinking={"type": "adaptive"}).content
    assert block.thinking.startswith("Let")
    thought = sdk(router.url).responses.create(model="scripted", input=[hello], max_output_tokens=2).output[0]
    assert thought.content[0].text.startswith("Let")

    begun = [hello, {"role": "assistant", "content": "Here"}]
    # With thinking on, vLLM's parser looks in the prompt for a token `</think>`, which this model does not have.
    rest = claude.create(model="scripted", messages=begun, max_tokens=2, thinking={"type": "disabled"}).content
    assert [(block.type, block.text) for block in rest] == [("text", " cause toward")]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.create(model="scripted", messages=[hello | {"content": words(17000)}], max_tokens=1)


@pytest.mark.parametrize(("history", "kept"), [("strip", False), ("preserve", True)])
def test_the_template_is_probed_through_vllms_renderer(pair, history, kept):
    with route_over([pair.decode], (), f"--history={history}") as router:
        agent = Agent(router.url)
        agent.messages += [
            {"role": "user", "content": "Hello."},
            {"role": "assistant", "content": "Hello.", "reasoning_content": "Marmaduke"},
            {"role": "user", "content": "Again."},
        ]
        assert ("Marmaduke" in agent.rendered()) is kept
