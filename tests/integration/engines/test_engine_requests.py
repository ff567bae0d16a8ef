"""Requests that llama.cpp would misread if they reached it as they were sent, on Cairn's worker and a stock server."""

import re
import sys
from importlib.metadata import version

import openai
import pytest
import requests

from cairn_bench.workload import READ_TOOL
from cairn_cli.processes import free_ports
from tests.rigs.agent import Agent, sdk, steering, words
from tests.rigs.facade import facade
from tests.rigs.fields import SHARED, unjudged
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import cairn_route, eventually, service, stock_servers

# The server leaves `strict` out of the prompt, and adds a description.
WRITE_TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "write", "strict": True}}
TOOLS = [WRITE_TOOL, READ_TOOL]
PASSED_ON = """
    adaptive_decay adaptive_target dry_allowed_length dry_base dry_multiplier dynatemp_exponent
    dynatemp_range generation_prompt min_keep mirostat mirostat_eta mirostat_tau n_discard n_keep n_predict
    post_sampling_probs reasoning_format reasoning_in_content repeat_penalty samplers speculative.types
    timings_per_token top_n_sigma typical_p xtc_probability xtc_threshold
    cache_prompt grammar json_schema n_indent reasoning_budget_message reasoning_budget_tokens reasoning_control
    response_fields return_tokens t_max_predict_ms
"""
UNLISTED = """
    cache_prompt chat_parser grammar_type json_schema message_delimiters n_cache_reuse n_cmpl n_indent parse_tool_calls
    preserved_tokens reasoning_budget_end_tag reasoning_budget_end_tags reasoning_budget_message
    reasoning_budget_start_tag reasoning_budget_tokens reasoning_control response_fields return_progress return_tokens
    t_max_predict_ms verbose
"""


def ask(endpoint, text="Hello", model="scripted", **fields):
    messages = [{"role": "user", "content": text}]
    return sdk(endpoint.url).chat.completions.create(model=model, messages=messages, **{"max_tokens": 330} | fields)


def outcome(reply):
    [choice] = reply.choices
    return choice.finish_reason, [call.function.name for call in choice.message.tool_calls or ()]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_every_field_of_the_servers_requests_has_been_judged(stock):
    """The server lists only some of them. All are in tools/server/server-schema.cpp and server-common.cpp."""
    assert version("xllamacpp") == "2026.10.11549", "read those two files of the new version"
    listed = requests.get(f"{stock[0]}/props").json()["default_generation_settings"]["params"]
    assert not unjudged([*listed, *UNLISTED.split()], "llamacpp", SHARED + PASSED_ON)


def test_a_field_that_would_change_the_answer_is_refused_also_when_counting(up):
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "lora": [{"id": 0}]}
    for path in ("chat/completions", "messages", "messages/count_tokens"):
        response = requests.post(f"{up.url}/v1/{path}", json=body)
        assert (response.status_code, "`lora` may not be set" in response.text) == (400, True)


@pytest.mark.parametrize("name", ["chat_parser", "messages"])
def test_a_raw_prompt_brings_no_parser_and_no_chat(up, name):
    response = requests.post(f"{up.url}/v1/completions", json={"model": "scripted", "prompt": "Hi", name: ["x"]})
    assert (response.status_code, f"`{name}`" in response.text) == (400, True)


def test_a_token_id_beyond_the_vocabulary_is_the_callers_error(endpoint):
    for prompt in ([1, 10**6], [[1], [10**6]], [1, -1]):
        with pytest.raises(openai.BadRequestError):
            sdk(endpoint.url).completions.create(model="scripted", prompt=prompt, max_tokens=1)
    assert ask(endpoint, max_tokens=1, logit_bias={"1000000": 5, "-1": 5}).choices


def test_a_tool_choice_holds_the_model_to_its_tools_and_keeps_the_prompt(endpoint):
    text = words(200)
    tokens = ask(endpoint, text, tools=TOOLS, **steering(call=True)).usage.prompt_tokens
    # The model knows only how to call `read`. Where it may neither do that nor stop, it goes on to the limit.
    for choice, call, expected in [
        (READ_TOOL, True, ("tool_calls", ["read"])),
        (READ_TOOL, False, ("length", [])),
        (WRITE_TOOL, True, ("length", [])),
        ("required", False, ("length", [])),
        ("none", True, ("stop", [])),
        (allowed("auto", READ_TOOL), False, ("stop", [])),
        (allowed("required", WRITE_TOOL), True, ("length", [])),
    ]:
        reply = ask(endpoint, text, tools=TOOLS, tool_choice=choice, **steering(call=call))
        assert outcome(reply) == expected, choice
        assert reply.usage.prompt_tokens == tokens
        assert reply.usage.prompt_tokens_details.cached_tokens > tokens - 20, choice


def test_a_call_cannot_be_required_beside_a_response_format(endpoint):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        ask(endpoint, tools=TOOLS, tool_choice=READ_TOOL, response_format={"type": "json_object"})


def test_a_request_may_ask_for_no_output(endpoint):
    text = words(100)
    reply = ask(endpoint, text, max_tokens=0, logprobs=True)
    assert outcome(reply) == ("length", [])
    assert reply.choices[0].message.model_dump(exclude_none=True) == {"role": "assistant", "content": ""}
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (0, reply.usage.prompt_tokens)
    assert "Let" not in repr(list(ask(endpoint, text, max_completion_tokens=0, stream=True)))
    raw = sdk(endpoint.url).completions.create(model="scripted", prompt=text + "\n", max_tokens=0)
    assert (raw.choices[0].text, raw.usage.completion_tokens) == ("", 0)


def test_a_client_never_sees_a_stock_servers_progress(route):
    chunks = [chunk.to_dict() for chunk in ask(route, words(3000), max_tokens=2, stream=True)]
    assert [chunk["choices"][0]["delta"].get("role") for chunk in chunks].count("assistant") == 1
    assert not any("prompt_progress" in chunk for chunk in chunks)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [False, True], ids=["stock", "any other server"])
def test_a_server_that_comes_back_with_another_model_is_served_only_under_its_new_name(hidden):
    [port] = free_ports(1)
    program = [sys.executable, "-m", "tests.rigs.stock_llamacpp", scripted_model().path, port]

    def status(model):
        body = {"model": model, "prompt": "Hi", "max_tokens": 1}
        return requests.post(f"{router.url}/v1/completions", json=body).status_code

    with service(program, port) as old, facade(old.url) as front:
        old.wait_for("/health")
        with cairn_route([front.url if hidden else old.url]) as router:
            assert status("scripted") == 200
            router.process.suspend()  # So that no probe sees the gap.
            old.process.kill()
            old.process.wait()
            with service([*program, "--template=qwen3"], port) as new:
                try:
                    new.wait_for("/health")
                finally:
                    router.process.resume()
                assert status("scripted") in (404, 503)
                eventually(lambda: status("qwen3") == 200)
                assert status("scripted") == 404
                assert [model.id for model in sdk(router.url).models.list()] == ["qwen3"]


def test_no_request_names_a_slot_that_is_busy():
    """The server would load the longer conversation's state under the job, which would then never end."""
    with stock_servers(1, "--slots=1") as [server], cairn_route([server.url]) as router:
        longer, shorter = Agent(router.url, words(14_000)), Agent(router.url, words(20))
        longer.say(call=True)
        shorter.say(call=True)
        shorter.give_result(12_000)
        eventually(lambda: requests.get(f"{server.url}/slots").json()[0]["is_processing"], every_s=0.01)
        longer.give_result(call=True)
        assert set(re.findall(r"task (\S+) \| selected slot by id", server.output)) == {"-1"}


@pytest.mark.parametrize("logprobs", [{}, {"logprobs": 1}, {"logprobs": 1, "n_probs": 0}, {"n_probs": 2}])
@pytest.mark.parametrize(("prompts", "n"), [(3, 1), (1, 3), (2, 2)])
def test_usage_counts_every_prompt_and_every_reply(endpoint, prompts, n, logprobs):
    def usage(prompt, n):
        request = {"model": "scripted", "prompt": prompt, "n": n, "max_tokens": 7}
        return sdk(endpoint.url).completions.create(**request, extra_body={"ignore_eos": True} | logprobs).usage

    texts = [words(count) for count in (5, 300, 40)[:prompts]]
    alone, together = [usage(text, 1) for text in texts], usage(texts, n)
    assert together.prompt_tokens == sum(one.prompt_tokens for one in alone)
    assert together.completion_tokens == n * sum(one.completion_tokens for one in alone)


@pytest.mark.parametrize(
    "logprobs",
    [{}, {"logprobs": True}, {"logprobs": True, "top_logprobs": 0}, {"logprobs": -1}, {"n_probs": 2}],
)
def test_usage_counts_every_choice_of_a_chat(endpoint, logprobs):
    request = {"model": "scripted", "messages": [{"role": "user", "content": words(5)}], "max_tokens": 7, "n": 3}
    reply = sdk(endpoint.url).chat.completions.create(**request, extra_body={"ignore_eos": True} | logprobs)
    assert reply.usage.completion_tokens == 21


def test_a_prompt_beside_a_chats_messages_is_not_what_is_counted(endpoint):
    request = {"model": "scripted", "messages": [{"role": "user", "content": words(300)}], "max_tokens": 1}
    reply = sdk(endpoint.url).chat.completions.create(**request, extra_body={"prompt": [[1], [1]]})
    assert reply.usage.prompt_tokens > 300
