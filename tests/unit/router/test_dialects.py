"""The translations, on chunks that no one engine gives all of."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from cairn_prompt.canonical import canonical_message
from cairn_prompt.reasoning import split_reasoning
from cairn_router.protocol.dialects import responses_references
from cairn_router.protocol.dialects.messages import Messages
from cairn_router.protocol.dialects.responses import Responses
from cairn_router.protocol.errors import ApiError, over_limit, unavailable
from cairn_router.protocol.reply import Reply
from cairn_router.protocol.validation import check_body, decode_body
from tests.rigs.bad_requests import nested

USER = {"role": "user", "content": "hi"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 60}}
IMAGE_URL = "data:image/png;base64,AAAA"
IMAGE_PART = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
TOOLS = [
    {"type": "function", "name": "read", "parameters": {"type": "object"}},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "namespace", "name": "mcp__db__", "description": "Tables.", "tools": [{"type": "function", "name": "q"}]},
]
THINKING = {"thinking": {"type": "adaptive"}}
MINIMAL = {Messages: {"max_tokens": 9, "messages": [USER]}, Responses: {"input": "hi"}}


def chat(kind, **fields):
    document = json.loads(json.dumps({"model": "m"} | MINIMAL[kind] | fields))
    return check_body(kind("req_1").to_chat(document), chat=True)


def opened(kind, **fields):
    dialect = kind("req_1")
    dialect.to_chat({"model": "m"} | MINIMAL[kind] | ({"tools": TOOLS} if kind is Responses else THINKING) | fields)
    return dialect


def chunk(delta, **choice):
    return json.dumps({"choices": [{"index": 0, "delta": delta, **choice}]}).encode()


def ending(reason, **choice):
    return [chunk({}, finish_reason=reason, **choice), json.dumps({"choices": [], "usage": USAGE}).encode()]


def parsed(stream):
    pairs = [block.split(b"\n") for block in stream.split(b"\n\n") if block]
    events = [json.loads(data.removeprefix(b"data: ")) for _, data in pairs]
    assert [name.decode() for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


@st.composite
def deltas(draw):
    """Reasoning, text and calls, in pieces and interleaved."""
    pieces = st.lists(st.text('ab \n"é', min_size=1, max_size=3), max_size=3)
    field = draw(st.sampled_from(["reasoning", "reasoning_content"]))
    lanes = [[{field: piece} for piece in draw(pieces)], [{"content": piece} for piece in draw(pieces)]]
    for index, name in enumerate(draw(st.lists(st.sampled_from(["read", "patch", "mcp__db__q"]), max_size=3))):
        text, cut = json.dumps({"input": "".join(draw(pieces))}), draw(st.integers(0, 12))
        functions = [{"name": name, "arguments": text[:cut]}, {"arguments": text[cut:]}]
        lanes.append([{"tool_calls": [{"index": index, "id": f"c{index}", "function": one}]} for one in functions])
    order = draw(st.permutations([lane for lane in lanes for _ in lane]))
    return [lane.pop(0) for lane in order]


def streamed(kind, given_deltas):
    dialect, reply, payloads = opened(kind), Reply(chat=True), [chunk(one) for one in [{"role": "a"}, *given_deltas]]
    for payload in payloads:
        reply.add(json.loads(payload))
    stream = b"".join(dialect.events([payload]) for payload in payloads) + dialect.last_events(ending("stop"))
    return parsed(stream), reply.message


def assert_same(echoed, reply):
    assert canonical_message(echoed) == canonical_message(reply)
    assert split_reasoning(echoed)[0].strip() == split_reasoning(reply)[0].strip()


@pytest.fixture(scope="module")
def shapes():
    return {Messages: TypeAdapter(RawMessageStreamEvent), Responses: TypeAdapter(ResponseStreamEvent)}


@settings(max_examples=60)
@given(given_deltas=deltas())
def test_a_streamed_message_comes_back_as_the_reply_that_it_was(shapes, given_deltas):
    events, reply = streamed(Messages, given_deltas)
    blocks, is_open = [], False
    for event in events:
        shapes[Messages].validate_python(event)
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        if "index" in event:
            assert (event["index"], is_open) == (len(blocks) - 1, event["type"] != "content_block_start")
            is_open = event["type"] != "content_block_stop"
        if event["type"] == "content_block_delta":
            [(name, piece)] = [pair for pair in event["delta"].items() if pair[0] != "type"]
            blocks[-1][name] = blocks[-1].get(name, "") + piece
    blocks = [one | {"input": json.loads(one["partial_json"])} if "input" in one else one for one in blocks]
    assert_same(chat(Messages, messages=[USER, {"role": "assistant", "content": blocks}])["messages"][1], reply)
    assert events[-2]["delta"]["stop_reason"] == ("tool_use" if "tool_calls" in reply else "end_turn")


@settings(max_examples=60)
@given(given_deltas=deltas().filter(lambda all_: any(one.get("content", "").strip() for one in all_)))
def test_a_streamed_response_comes_back_as_the_reply_that_it_was(shapes, given_deltas):
    events, reply = streamed(Responses, given_deltas)
    for number, event in enumerate(events):
        assert shapes[Responses].validate_python(event).sequence_number == number
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    for item in items:
        pieces = "".join(event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"])
        assert pieces == (item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input")))
    [_, echoed] = chat(Responses, input=[USER, *items])["messages"]
    assert_same(echoed, reply)


def test_whole_replies_have_the_sdks_shapes_and_count_cached_tokens():
    call = {"id": "c", "function": {"name": "mcp__db__q", "arguments": '{"cut": '}}
    message = {"reasoning": "hm", "content": "So.", "tool_calls": [call]}
    reply = {"choices": [{"message": message, "finish_reason": "length"}], "usage": USAGE}

    whole = Message.model_validate(opened(Messages).whole(reply))
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use"]
    assert (whole.stop_reason, whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == ("max_tokens", 40, 60)

    whole = Response.model_validate(opened(Responses).whole(reply))
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.output[2].namespace, whole.output[2].name, whole.output[2].status) == ("mcp__db__", "q", "incomplete")
    assert (whole.usage.input_tokens, whole.usage.input_tokens_details.cached_tokens) == (100, 60)


@pytest.mark.parametrize("field", ["stop_reason", "matched_stop"])
@pytest.mark.parametrize(("met", "reason"), [("END", "stop_sequence"), (2, "end_turn"), ("<|im_end|>", "end_turn")])
def test_a_stop_sequence_is_named_if_the_engine_names_it(field, met, reason):
    events = parsed(opened(Messages, stop_sequences=["END"]).last_events(ending("stop", **{field: met})))
    assert events[-2]["delta"] == {"stop_reason": reason, "stop_sequence": "END" if met == "END" else None}


@pytest.mark.parametrize(("depth", "name"), [(123, "read"), (124, "invalid_tool_call"), (300, "invalid_tool_call")])
def test_a_deeply_nested_call_is_taken_back(depth, name):
    calls = [{"id": "a", "function": {"name": "read", "arguments": nested(depth)}}]
    [use] = opened(Messages).whole({"choices": [{"message": {"tool_calls": calls}, "finish_reason": "stop"}]})[
        "content"
    ]
    body = decode_body(json.dumps({"messages": [USER, {"role": "assistant", "content": [use]}]}).encode())
    [call] = chat(Messages, **body)["messages"][1]["tool_calls"]
    assert (use["name"], call["function"]["name"]) == (name, "read")


@pytest.mark.parametrize(
    ("kind", "needless", "impossible"),
    [
        (Messages, {"type": "auto"}, {"type": "any"}),
        (Messages, {"type": "none"}, {"type": "tool", "name": "read"}),
        (Responses, "auto", "required"),
        (Responses, "none", {"type": "function", "name": "read"}),
    ],
)
def test_a_call_cannot_be_required_where_there_are_no_tools(kind, needless, impossible):
    assert chat(kind, tool_choice=needless, tools=[]) == chat(kind)
    with pytest.raises(ApiError, match="`tool_choice`"):
        chat(kind, tool_choice=impossible)


def test_a_request_of_claude_codes():
    cached = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    reply = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "hm", "signature": "another server's"},
        *({"type": "tool_use", "id": name, "name": "Read", "input": {"path": "é"}} for name in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [image]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No file.", "is_error": True, **cached},
        {"type": "text", "text": "<system-reminder>Go on.</system-reminder>"},
    ]
    assert chat(
        Messages,
        system=[{"type": "text", "text": "A"}, {"type": "text", "text": "B", **cached}],
        messages=[USER, {"role": "assistant", "content": reply}, {"role": "user", "content": results}],
        tools=[{"name": "Read", "description": "d", "input_schema": {"type": "object"}, **cached}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "disabled"},
        stop_sequences=["END"],
        metadata={"user_id": "u"},
        context_management={"edits": []},
        top_k=3,
        id_slot=1,
    ) == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "A\n\nB"},
            USER,
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "hm",
                "tool_calls": [
                    {"id": name, "type": "function", "function": {"name": "Read", "arguments": '{"path":"é"}'}}
                    for name in "ab"
                ],
            },
            {"role": "tool", "tool_call_id": "a", "content": [IMAGE_PART]},
            {"role": "tool", "tool_call_id": "b", "content": f"The tool failed.\n\nNo file.\n\n{results[2]['text']}"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "Read", "description": "d", "parameters": {"type": "object"}}}
        ],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
        "stop": ["END"],
        "max_tokens": 9,
        "top_k": 3,
    }


def test_a_users_words_beside_a_result_are_a_user_message():
    content = [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": "hi"}]
    messages = chat(Messages, messages=[{"role": "user", "content": content}])["messages"]
    assert messages == [{"role": "tool", "tool_call_id": "a", "content": ""}, USER]


def test_consecutive_messages_of_one_role_are_one_turn():
    said = [("user", "a"), ("user", "b"), ("assistant", "{"), ("assistant", "}"), ("user", "c")]
    messages = chat(Messages, messages=[{"role": role, "content": text} for role, text in said])["messages"]
    assert [message["content"] for message in messages] == ["a\n\nb", "{}", "c"]


@pytest.mark.parametrize(("sent", "passed"), [("", "{}"), ('{"path": "/t', "{}"), ('{"a":  1}', '{"a":  1}')])
def test_a_call_that_was_cut_off_can_come_back(sent, passed):
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": sent}
    _, reply, _ = chat(Responses, input=[USER, call, USER])["messages"]
    assert reply["tool_calls"][0]["function"]["arguments"] == passed


def test_a_request_of_codexs():
    def thought(text):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
        USER,
        thought("of a stream that failed"),
        thought("hm"),
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+"},
        {
            "type": "custom_tool_call_output",
            "call_id": "a",
            "output": [{"type": "input_image", "image_url": IMAGE_URL}],
        },
        thought("of another that failed"),
    ]
    ignored = {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {}}
    options = {"reasoning": {"effort": "low"}, "tool_choice": {"type": "custom", "name": "patch"}, **ignored}
    body = chat(Responses, instructions="A", input=history, tools=TOOLS, prompt_cache_key="k", **options)
    call = {"id": "a", "type": "function", "function": {"name": "patch", "arguments": '{"input":"+"}'}}
    assert [(tool["function"]["name"], tool["function"]["description"]) for tool in body.pop("tools")] == [
        ("read", ""),
        ("patch", "`input` must follow this lark grammar:\nstart: /.+/"),
        ("mcp__db__q", "Tables."),
    ]
    assert body == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "A"},
            {"role": "developer", "content": "B"},
            USER,
            {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": [IMAGE_PART]},
        ],
        "tool_choice": {"type": "function", "function": {"name": "patch"}},
        "reasoning_effort": "low",
        "prompt_cache_key": "k",
    }


def test_a_schema_for_the_output_is_the_same_in_both():
    form = {"type": "json_schema", "schema": {"type": "object"}}
    wanted = {"type": "json_schema", "json_schema": {"name": "output", "schema": {"type": "object"}}}
    assert chat(Messages, output_config={"format": form})["response_format"] == wanted
    assert chat(Responses, text={"format": form})["response_format"] == wanted


def saying(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (Responses, {"previous_response_id": "resp_1"}, "`previous_response_id` 'resp_1' was not found"),
        (Responses, {"conversation": "c"}, "`conversation` is not"),
        (Responses, {"background": True}, "`background` is not"),
        (Responses, {"truncation": "auto"}, "`truncation: auto` is not"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "logprobs` is not"),
        (Responses, {"store": "false"}, "$.store"),
        (Responses, {"n": 2}, "`n` is not"),
        (Responses, {"tools": [{"type": "web_search"}]}, "`web_search`, at `$.tools[0]`, is not"),
        (Responses, {"tools": TOOLS + TOOLS}, "two tools have the name `read`"),
        (Responses, {"tool_choice": {"type": "shell"}}, "`shell`"),
        (Responses, {"input": saying({"type": "input_image", "file_id": "f"})}, "`file_id`"),
        (Responses, {"input": saying({"type": "input_image", "image_url": "file:///a"})}, "data: URL"),
        (Responses, {"input": None}, "`input`"),
        (Responses, {"input": [5]}, "$.input[0]"),
        (Messages, {"max_tokens": None}, "`max_tokens`"),
        (Messages, {"mcp_servers": [{}]}, "`mcp_servers` is not"),
        (Messages, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`web_search_20250305`"),
        (Messages, {"tools": [{"name": "a"}]}, "`input_schema`"),
        (Messages, {"messages": saying({"type": "image", "source": {"type": "file"}})}, "`file`"),
        (Messages, {"messages": saying({"type": "image", "source": {"type": "url", "url": "a.png"}})}, "data: URL"),
        (Messages, {"messages": [{"role": "tool", "content": "a"}]}, "$.messages[0].role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(kind, fields, cause):
    with pytest.raises(ApiError) as refusal:
        chat(kind, **fields)
    assert (refusal.value.status, cause in refusal.value.message) == (400, True), refusal.value.message


@pytest.mark.parametrize(
    ("error", "kind", "code"),
    [
        (unavailable("Gone."), "overloaded_error", "server_error"),
        (over_limit("Full.", "queue", 1), "rate_limit_error", "rate_limit_exceeded"),
        (ApiError(400, "Long.", "context_length_exceeded"), "invalid_request_error", "context_length_exceeded"),
        (ApiError(400, "Bad."), "invalid_request_error", "invalid_prompt"),
    ],
)
def test_an_error_after_keep_alives(error, kind, code):
    messages, responses = opened(Messages), opened(Responses)
    ping, failure = parsed(messages.keep_alive() + messages.error_events(error))
    assert (ping["type"], failure["type"], failure["error"]["type"]) == ("ping", "error", kind)

    events = parsed(responses.keep_alive() + responses.keep_alive() + responses.error_events(error))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds == ["created", "in_progress", "in_progress", "error", "failed"]
    assert events[-1]["response"]["error"]["code"] == code


@pytest.mark.parametrize("kind", [Messages, Responses])
def test_a_reply_with_no_finish_reason_has_no_clean_end(kind):
    with pytest.raises(ApiError, match="middle of the reply"):
        opened(kind).last_events([chunk({"content": "a"}), *ending(None)])


def test_a_stream_is_kept_alive_while_a_call_is_held_back():
    dialect, call = opened(Messages), [chunk({"tool_calls": [{"index": 0, "function": {"name": "read"}}]})]
    assert [event["type"] for event in parsed(dialect.events(call))] == ["message_start"]
    assert dialect.events(call) == b""
    assert parsed(dialect.keep_alive()) == [{"type": "ping"}]
    assert parsed(dialect.last_events(ending("tool_calls")))[0]["content_block"]["id"].startswith("call_")


@pytest.mark.parametrize("kind", [Messages, Responses])
@pytest.mark.parametrize("delta", [{"reasoning": "a", "content": "b"}, {"tool_calls": [{}] * 10_001}])
def test_a_reply_of_endless_small_blocks_is_refused(kind, delta):
    with pytest.raises(ApiError, match="10,000 blocks"):
        opened(kind).events([chunk(delta)] * 5002)


def test_a_stored_reply_is_split_once_however_often_it_is_referred_to(monkeypatch):
    splits = []
    monkeypatch.setattr(responses_references, "split_reasoning", lambda reply: splits.append(reply) or ("Hm", reply))
    document = {"input": [{"id": f"rs_a_{number}"} for number in range(100)]}
    responses_references.resolve(document, {"req_a": {"content": "Yes"}})
    assert (document["input"], len(splits)) == ([{"type": "reasoning", "content": [{"text": "Hm"}]}], 1)
