"""What a caller may set, and what keeps one cache scope from another."""

import openai
import pytest

from cairn_bench.workload import READ_TOOL
from tests.rigs.agent import sdk, words
from tests.rigs.fields import SHARED, request_fields, unjudged
from tests.rigs.projector import image
from tests.rigs.vllm.agent import ROUNDING, distance, probe
from tests.rigs.vllm.servers import BIN, UNIT, route_over

WRITE_TOOL = {"type": "function", "function": {"name": "write", "parameters": {"type": "object", "properties": {}}}}
PASSED_ON = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words documents include_reasoning
    include_stop_str_in_output length_penalty logprob_token_ids repetition_detection return_prompt_text
    return_token_offsets return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start
    spaces_between_special_tokens stream_interval structured_outputs thinking_token_budget truncate_prompt_tokens
    truncation_side use_beam_search watermarking
"""


@pytest.fixture
def alone(pair):
    with route_over([pair.decode]) as router:
        yield router


def ask(router, content, **fields):
    messages = [{"role": "user", "content": content}]
    return sdk(router.url).chat.completions.create(model="scripted", messages=messages, **{"max_tokens": 1} | fields)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_every_field_of_its_requests_has_been_judged():
    modules = [f"vllm.entrypoints.openai.{kind}.protocol" for kind in ("chat_completion", "completion")]
    assert not unjudged(request_fields(BIN / "vllm", modules), "vllm", SHARED + PASSED_ON)


@pytest.mark.only("hybrid")
@pytest.mark.smoke
def test_an_image_is_never_taken_for_another_by_the_name_that_its_caller_gave_it(pair, alone):
    def shown(part):
        agent.messages[1:] = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
        return probe(agent)

    agent = pair.agent(alone)
    private, own = shown(image(10) | {"uuid": "logo"}), shown(image(240) | {"uuid": "logo"})
    assert distance(own, shown(image(240))) < ROUNDING < distance(own, private)
    by_name = shown({"type": "image_url", "image_url": None, "uuid": "logo"})
    assert (by_name.status_code, "`uuid`" in by_name.text) == (400, True)


@pytest.mark.only("hybrid")
def test_a_salt_separates_the_caches_of_prompts_and_of_images(pair, alone):
    def hits(salt):
        before = pair.decode.metric("mm_cache_hits_total")
        reply = ask(alone, content, extra_body={"cache_salt": salt})
        pair.settled()
        return cached(reply) > 0, pair.decode.metric("mm_cache_hits_total") - before

    content = [image(77), {"type": "text", "text": words(200)}]
    first, other, unsalted, again = map(hits, ("a", "b", None, "a"))
    assert first == other == unsalted
    assert (first[0], again[0], again[1] > first[1]) == (False, True, True)


@pytest.mark.only("hybrid")
def test_a_tool_choice_is_honoured_with_the_same_prompt_or_refused(alone):
    def choosing(choice):
        # vLLM starts a grammar at the token that ends reasoning, which the scripted model does not have.
        extra = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
        return ask(alone, text, tools=[WRITE_TOOL, READ_TOOL], tool_choice=choice, max_tokens=300, **extra)

    def allowed(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [WRITE_TOOL]}}

    text = words(100)
    tokens = choosing("auto").usage.prompt_tokens
    for choice, names in [("none", set()), (READ_TOOL, {"read"}), (allowed("required"), {"write"})]:
        reply = choosing(choice)
        assert reply.usage.prompt_tokens == tokens <= cached(reply) + UNIT
        assert {call.function.name for call in reply.choices[0].message.tool_calls or ()} == names
    assert choosing("required").choices[0].finish_reason != "stop"
    with pytest.raises(openai.BadRequestError, match="allowed_tools"):
        choosing(allowed("auto"))


@pytest.mark.only("hybrid")
def test_a_request_for_no_output_fills_the_cache(router):
    text = words(600)
    reply = ask(router, text, max_tokens=0)
    assert reply.choices[0].message.model_dump(exclude_none=True) == {"role": "assistant", "content": ""}
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 0)
    assert cached(ask(router, text)) > 500


@pytest.mark.only("hybrid")
def test_a_value_out_of_range_is_the_callers_error_and_the_server_lives(alone):
    beyond = 10**6
    for fields in [
        {"prompt": [1, beyond]},
        {"prompt": [[1], [beyond]]},
        {"logit_bias": {str(beyond): 1}},
        {"logprobs": 100},
        {"n": beyond},
        {"extra_body": {"stop_token_ids": [beyond], "min_tokens": 1}},
        {"extra_body": {"allowed_token_ids": [beyond]}},
    ]:
        with pytest.raises(openai.BadRequestError):
            sdk(alone.url).completions.create(**{"model": "scripted", "prompt": "Hi", "max_tokens": 2} | fields)
    assert ask(alone, "Hi").choices
