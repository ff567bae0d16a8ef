"""What a caller can send, to a single server and to a pair."""

from contextlib import suppress
from functools import partial

import openai
import pytest

from cairn_bench.workload import READ_TOOL
from tests.rigs.agent import sdk, words
from tests.rigs.fields import SHARED, request_fields, unjudged
from tests.rigs.sglang.servers import SGLANG, VOCABULARY, route_over

WRITE_TOOL = {"type": "function", "function": {"name": "write", "parameters": {"type": "object", "properties": {}}}}
PASSED_ON = """
    best_of ebnf json_schema no_stop_trim regex return_cached_tokens_details
    return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64
    return_flat_raw_top_logprobs_b64 return_input_ids_in_sglext return_output_ids_in_sglext return_prompt_token_ids
    return_spec_tokens_details routed_experts_start_len sampling_logprobs_mode separate_reasoning stream_reasoning task
    thinking watermark
"""


@pytest.fixture(scope="module", params=["single", "pair"])
def client(request, running):
    if request.param == "pair":
        yield sdk(running("dense").router.url)
        return
    with route_over([request.getfixturevalue("single")]) as router:
        yield sdk(router.url)


def ask(client, text, **fields):
    fields = {"max_tokens": 2} | fields
    return client.chat.completions.create(model="scripted", messages=[{"role": "user", "content": text}], **fields)


def cached(reply):
    details = reply.usage.prompt_tokens_details
    return details.cached_tokens if details else 0


def test_a_token_id_beyond_the_vocabulary_is_refused_and_the_server_lives(client):
    for prompt in ([1, VOCABULARY], [[1], [2, 10**9]], ["1", VOCABULARY], [1, str(VOCABULARY)], [-1]):
        with pytest.raises(openai.BadRequestError, match="prompt"):
            client.completions.create(model="scripted", prompt=prompt, max_tokens=1)
    for name in ("input_ids", "stop_token_ids"):
        with pytest.raises(openai.BadRequestError, match=name):
            ask(client, "Hello", extra_body={name: [VOCABULARY + 5], "min_tokens": 2})
    assert (
        client.completions.create(model="scripted", prompt=[1, VOCABULARY - 1], max_tokens=1).usage.prompt_tokens == 2
    )


@pytest.mark.parametrize("value", [[], [1], {"a": 1}], ids=str)
def test_a_template_variable_that_the_detokenizer_reads_never_reaches_it(client, value):
    fields = {"chat_template_kwargs": {"spaces_between_special_tokens": value}}
    with client.chat.completions.create(
        model="scripted", messages=[{"role": "user", "content": "Hello"}], max_tokens=150, stream=True
    ) as other:
        with suppress(openai.BadRequestError):
            ask(client, "Hello", extra_body=fields, max_tokens=50)
        assert list(other)[-1].choices[0].finish_reason


def test_a_caller_does_not_choose_how_an_image_is_tiled(client):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "max_dynamic_patch": 10**5}}
    with pytest.raises(openai.BadRequestError, match=r"image_url\.max_dynamic_patch"):
        ask(client, [image])


def test_a_chat_that_asks_for_token_ids_is_told_which_field_gives_them(client):
    with pytest.raises(openai.BadRequestError, match="return_output_ids_in_sglext"):
        ask(client, "Hello", extra_body={"return_token_ids": True})
    reply = ask(client, "Hello", extra_body={"return_output_ids_in_sglext": True})
    assert len(reply.sglext["output_ids"][0]) == 2


def test_text_far_beyond_the_context_is_refused_before_the_server_tokenizes_it(client):
    with pytest.raises(openai.BadRequestError, match="bytes of text") as refused:
        ask(client, "word " * 6_000_000)
    assert refused.value.code == "context_length_exceeded"
    assert ask(client, "Hello").choices


def test_every_field_of_its_requests_has_been_judged():
    fields = request_fields(SGLANG, ["sglang.srt.entrypoints.openai.protocol"] * 2)
    assert not unjudged(fields, "sglang", SHARED + PASSED_ON)


def test_each_scope_has_a_cache_of_its_own(client, single, running):
    text = words(100)
    body = {"model": "scripted", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
    assert all(server.post("/v1/chat/completions", body).ok for server in (single, running("dense").prefill))
    salts = (None, None, "a", "b", "a")
    hits = [cached(ask(client, text, extra_body={"cache_salt": salt})) > 100 for salt in salts]
    assert hits == [False, True, False, False, True]
    assert not cached(ask(client, text, extra_headers={"x-cairn-cold": "1"}))


def test_a_tool_choice_does_not_change_the_prompt(client):
    text, tools = words(50), [READ_TOOL, WRITE_TOOL]
    briefly = partial(ask, client, text, tools=tools, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    tokens = briefly().usage.prompt_tokens
    only_write = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WRITE_TOOL]}}
    for choice in ("none", "required", WRITE_TOOL, only_write):
        reply = briefly(tool_choice=choice, max_tokens=40, temperature=0)
        assert (reply.usage.prompt_tokens, cached(reply)) == (tokens, tokens - 1)
        called = {call.function.name for call in reply.choices[0].message.tool_calls or ()}
        assert choice == "required" or called == (set() if choice == "none" else {"write"})
    only_write["allowed_tools"]["mode"] = "auto"
    with pytest.raises(openai.BadRequestError, match="allowed_tools"):
        briefly(tool_choice=only_write)


def test_a_request_may_ask_for_no_output(client):
    chat = ask(client, "Hello", max_tokens=0)
    text = client.completions.create(model="scripted", prompt="Hello", max_tokens=0)
    assert (chat.choices[0].message.content, text.choices[0].text) == ("", "")
    assert chat.usage.completion_tokens == text.usage.completion_tokens == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {str(VOCABULARY): 1}},
        {"logit_bias": {"-1": 1}},
        {"logprobs": VOCABULARY},
        {"n": 10**6},
        {"prompt": ""},
        {"prompt": ["a", ""]},
        {"model": "scripted:adapter"},
    ],
    ids=str,
)
def test_a_value_out_of_range_is_the_callers_error(client, fields):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)):
        client.completions.create(**{"model": "scripted", "prompt": "Hello", "max_tokens": 2} | fields)
    assert ask(client, "Hello").choices


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": -1},
        {"echo": True, "logprobs": 1},
        {"top_k": 2**40},
        {"routed_experts_start_len": 99},
        {"max_tokens": 2**70},
        {"prompt": ["a", " "], "n": 2},
        {"temperature": 1e-45},
        {"top_p": 1e-50, "min_p": 1},
        {"repetition_penalty": 1e-45},
    ],
    ids=str,
)
def test_the_server_outlives_an_extreme_value(client, fields):
    with suppress(openai.BadRequestError):
        client.completions.create(model="scripted", prompt="Hello", max_tokens=4, extra_body=fields)
    assert ask(client, "Hello").choices
