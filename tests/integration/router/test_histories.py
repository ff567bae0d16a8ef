"""Histories that must not end their conversation, through the official SDKs, on real workers."""

import json

import pytest
import requests

from cairn_bench.workload import READ_TOOL
from tests.integration.router.test_dialects import OnMessages, OnResponses, claude
from tests.rigs.agent import FRAME, Agent, sdk, steering, words
from tests.rigs.script import REASONING_TOKENS
from tests.rigs.services import eventually

# "Let", the reasoning, its end, the call's opening and "notes": all but the call's end.
TOKENS_INTO_THE_CALL = REASONING_TOKENS + 4


def record(endpoint, request_id):
    return requests.get(f"{endpoint.url}/admin/requests/{request_id}").json()


def user(tokens=40):
    return {"role": "user", "content": words(tokens)}


def test_a_chat_goes_on_after_a_call_that_was_cut(endpoint):
    agent = Agent(endpoint.url)
    cut = agent.say(call=True, max_tokens=TOKENS_INTO_THE_CALL)
    [call] = agent.messages[-1]["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(call["function"]["arguments"])
    del agent.messages[-1]["reasoning_content"]

    following = record(endpoint, agent.give_result(max_tokens=1).id)
    assert (following["conversation"], following["restored_messages"]) == (record(endpoint, cut.id)["conversation"], 1)


@pytest.mark.parametrize(
    "reply",
    [
        {"tool_calls": [{"id": "a", "type": "function", "function": {"name": "read", "arguments": ""}}]},
        {"tool_calls": [{"id": "a", "type": "function", "function": {"name": "read", "arguments": "[1]"}}]},
        {"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "read", "input": "notes"}}]},
        {"content": None, "reasoning_content": "Let"},
        {"content": [{"type": "refusal", "refusal": "No."}]},
    ],
    ids=["empty arguments", "a list", "a custom call", "only reasoning", "a refusal"],
)
def test_a_chat_history_is_taken(up, reply):
    results = [{"role": "tool", "tool_call_id": "a", "content": "Done."}] if "tool_calls" in reply else []
    messages = [user(5), {"role": "assistant", **reply}, *results, user(5)]
    assert sdk(up.url).chat.completions.create(model="scripted", messages=messages, tools=[READ_TOOL], max_tokens=1).id


@pytest.mark.parametrize("stream", [False, True])
def test_messages_gives_no_cut_call_to_run_and_takes_it_back(up, stream):
    agent = OnMessages(up.url)
    agent.history.append(user())
    request = agent.request() | {"max_tokens": TOKENS_INTO_THE_CALL, "extra_body": steering(call=True)}
    if stream:
        with agent.api.stream(**request) as events:
            cut, request_id = events.get_final_message(), events.request_id
    else:
        request_id = (cut := agent.api.create(**request))._request_id
    call = cut.content[-1]
    assert (cut.stop_reason, call.name, call.input["name"]) == ("max_tokens", "invalid_tool_call", "read")

    agent.history.append({"role": "assistant", "content": cut.content})
    agent.give_result("No such tool.")
    following = agent.api.create(**agent.request(), max_tokens=1)
    assert record(up, following._request_id)["conversation"] == record(up, request_id)["conversation"]


def test_a_stream_that_its_client_left_is_taken_back_into_its_conversation(up):
    agent = OnMessages(up.url)
    agent.history.append(user())
    first = agent.api.create(**agent.request(), max_tokens=5)
    agent.history += [{"role": "assistant", "content": first.content}, user()]
    # The model would otherwise end its reply about as soon as the client can leave.
    with agent.api.stream(**agent.request(), max_tokens=10_000, extra_body={"ignore_eos": True}) as events:
        next(event for event in events if event.type == "thinking")
        so_far = events.current_message_snapshot.content
    assert eventually(lambda: record(up, events.request_id).get("status")) == 499
    agent.history += [{"role": "assistant", "content": so_far}, user()]
    following = agent.api.create(**agent.request(), max_tokens=1)
    assert record(up, following._request_id)["conversation"] == record(up, first._request_id)["conversation"]


def test_reasoning_that_was_not_asked_for_is_not_sent_and_is_restored(up):
    agent = OnMessages(up.url)
    agent.history.append(user())
    request = {name: value for name, value in agent.request().items() if name != "thinking"}
    with agent.api.stream(**request, max_tokens=1000, extra_body=steering(call=True)) as events:
        content = events.get_final_message().content
    assert [block.type for block in content] == ["tool_use"]

    agent.history.append({"role": "assistant", "content": content})
    agent.give_result(words(100))
    following = agent.api.create(**request, max_tokens=1)
    assert following.content == []
    assert record(up, following._request_id)["restored_messages"] == 1
    assert following.usage.input_tokens <= 100 + FRAME


def test_message_start_has_the_prompts_size(up):
    request = {"model": "scripted", "messages": [user(300)], "max_tokens": 1}
    start, *_, end, _ = claude(up.url).messages.create(**request, stream=True)
    sizes = [usage.input_tokens + usage.cache_read_input_tokens for usage in (start.message.usage, end.usage)]
    assert sizes[0] == sizes[1] > 300


def test_no_tokens_warms_the_cache(up):
    api, request = claude(up.url).messages, {"model": "scripted", "system": words(600), "messages": [user(5)]}
    warming = api.create(**request, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert api.create(**request, max_tokens=1).usage.input_tokens <= FRAME


def test_a_document_and_a_summary_reach_the_model(up):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": words(200)}}
    messages = [
        {"role": "assistant", "content": [{"type": "compaction", "content": words(300)}]},
        {"role": "user", "content": [document, {"type": "hologram"}]},
    ]
    usage = claude(up.url).beta.messages.create(model="scripted", messages=messages, max_tokens=1).usage
    assert usage.input_tokens + usage.cache_read_input_tokens > 500
    assert 'cairn_blocks_as_text_total{type="document"} 0.0' not in (page := requests.get(f"{up.url}/metrics").text)
    assert 'cairn_blocks_as_text_total{type="document"}' in page


def test_a_reference_stands_for_the_item_that_cairn_gave(up):
    agent = OnResponses(up.url)
    agent.history.append(user())
    agent.ask(call=True, store=True, stream=True)
    agent.give_result(words(100))
    agent.history[1:3] = [{"type": "item_reference", "id": item.id} for item in agent.history[1:3]]
    assert 100 < agent.ask()[2] <= 100 + FRAME
