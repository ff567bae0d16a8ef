"""What the chat form has no place for."""

import base64
import json
import tracemalloc

import pytest

from cairn_engines.error_text import presentable
from cairn_router.protocol import foreign_blocks
from cairn_router.protocol.dialects.dialect import Dialect
from cairn_router.protocol.dialects.messages import Messages
from cairn_router.protocol.dialects.responses import Responses
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import check_body

USER = {"role": "user", "content": "Go on."}
PDF = base64.b64encode(b"%PDF-1.7").decode()
NOTE = base64.b64encode(b"A cairn marks the way.").decode()


def chat(dialect, **fields):
    return check_body(dialect.to_chat(json.loads(json.dumps({"model": "m"} | fields))), chat=True)


def from_messages(*messages, **fields):
    return chat(Messages("req_1"), max_tokens=9, messages=messages, **fields)


def saying(*blocks, role="user"):
    return {"role": role, "content": blocks}


def counts():
    [family] = foreign_blocks.COUNTER.collect()
    return {one.labels["type"]: one.value for one in family.samples if one.name.endswith("_total")}


@pytest.mark.parametrize(
    ("block", "label", "shown"),
    [
        ({"type": "document", "source": {"type": "text", "data": 'A "cairn"\nmarks'}}, "document", 'A "cairn"\nmarks'),
        ({"type": "document", "source": {"type": "content", "content": "A cairn"}}, "document", "\n\nA cairn"),
        ({"type": "document", "source": {"type": "base64", "data": PDF}}, "document", "cannot read"),
        ({"type": "search_result", "content": [{"type": "text", "text": "A cairn"}]}, "search_result", "\n\nA cairn"),
        ({"type": "tool_reference", "tool_name": "grep"}, "tool_reference", "grep"),
        ({"type": "hologram", "text": "A cairn", "encrypted_content": PDF}, "other", "A cairn"),
    ],
)
def test_a_block_reaches_the_model_as_text_and_is_counted(block, label, shown):
    before = counts()
    [alone] = from_messages(saying(block))["messages"]
    marked = block | {"cache_control": {"type": "ephemeral"}}
    [in_result] = from_messages(saying({"type": "tool_result", "tool_use_id": "a", "content": [marked]}))["messages"]
    assert alone["content"] == in_result["content"]
    assert (shown in alone["content"], PDF in alone["content"]) == (True, False)
    assert counts() == before | {label: before[label] + 2}


def test_a_text_file_is_decoded_in_every_dialect():
    data = {"file_data": f"data:text/plain;base64,{NOTE}"}
    source = {"type": "base64", "media_type": "text/plain", "data": NOTE}
    for body in (
        chat(Dialect(), messages=[saying({"type": "file", "file": data})]),
        chat(Responses("req_1"), input=[saying({"type": "input_file", **data})]),
        from_messages(saying({"type": "document", "source": source})),
    ):
        assert "A cairn marks the way." in json.dumps(body)


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_the_model_is_told_that_a_tool_failed(failure):
    [result] = from_messages(saying({"type": "tool_result", "tool_use_id": "a", **failure}))["messages"]
    assert result["content"] == "The tool failed."


@pytest.mark.parametrize("role", ["assistant", "user"])
def test_a_summary_stands_for_all_that_is_before_it(role):
    summary, failed = {"type": "compaction", "content": "We met."}, {"type": "compaction", "content": None}
    reply = saying(failed, {"type": "text", "text": "So."}, role="assistant")
    body = from_messages(
        {"role": "user", "content": "Old."}, saying(summary, role=role), reply, USER, system="Be kind."
    )
    contents = [message["content"] for message in body["messages"]]
    assert contents == ["Be kind.", "A summary of the conversation so far:\n\nWe met.", "So.", "Go on."]


def test_a_history_can_change_the_tools():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [
        *(change("removal", type="tool_reference", name=name) for name in "ab"),
        change("addition", type="tool_reference", name="b"),
        change("addition", type="tool_definition", definition={"name": "c", "input_schema": {}}),
    ]
    tools = [{"name": name, "input_schema": {}} for name in "ab"]
    body = from_messages(USER, saying(*changes, role="system"), tools=tools)
    assert [tool["function"]["name"] for tool in body["tools"]] == ["b", "c"]


def test_an_unknown_item_does_not_end_a_tool_loop():
    items = [
        {"type": "web_search_call", "action": {"query": "cairns"}},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Done."},
        {"type": "current_time_reminder", "current_time": "noon"},
    ]
    _, reply, result = chat(Responses("req_1"), input=[USER, *items])["messages"]
    assert ("cairns" in reply["content"], result["role"], "noon" in result["content"]) == (True, "tool", True)


def test_a_reference_is_replaced_by_its_item_once_or_else_named():
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    reply = {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]}
    ids = ["rs_1f_0", "msg_1f_0", "msg_1f_0", "msg_1f_1", "fc_1f_0", "msg_of_another_server"]
    document = {"input": [USER, *({"id": one} for one in ids)]}
    dialect = Responses("req_3f")
    assert dialect.references(document) == ["req_1f"]
    dialect.recall({"req_1f": reply})
    named = {"role": "user", "content": '{"id":"msg_of_another_server","type":"item_reference"}'}
    assert (chat(dialect, **document)["messages"], dialect.lost_replies) == ([USER, reply, named], 0)


@pytest.mark.parametrize("ids", [["fc_1f_0"], ["rs_1f_0", "msg_1f_0", "fc_1f_0", "fc_1f_1"]])
def test_a_lost_reply_keeps_its_place_and_its_calls_output_is_text(ids):
    output = {"type": "function_call_output", "call_id": "a", "output": "Done."}
    dialect = Responses("req_3f")
    assert chat(dialect, input=[USER, *({"id": one} for one in ids), output])["messages"] == [
        USER,
        {"role": "assistant", "content": "[This reply is no longer available.]"},
        {"role": "user", "content": "The output of a:\n\nDone."},
    ]
    assert dialect.lost_replies == 1


def test_lost_reasoning_leaves_the_rest_of_its_reply_as_it_was():
    rest = [{"role": "assistant", "content": "So."}, USER]
    assert chat(Responses("req_3f"), input=[USER, {"id": "rs_1f_0"}, *rest])["messages"] == [USER, *rest]


@pytest.mark.parametrize(
    "fields",
    [
        {"functions": [{"name": "a"}]},
        {"modalities": ["audio"]},
        {"web_search_options": {}},
        {"tools": [{"type": "custom"}]},
    ],
)
def test_a_chat_field_that_engines_would_ignore_is_refused_by_name(fields):
    with pytest.raises(ApiError, match=f"`{next(iter(fields))}`"):
        chat(Dialect(), messages=[USER], **fields)


def test_a_long_value_takes_no_memory_beyond_a_few_copies():
    block, error = {"type": "x", "v": "data:" + ";a" * 500_000}, 'File "a", line 1' + "\n    " * 200_000
    tracemalloc.start()
    try:
        assert foreign_blocks.as_text(block).endswith(';a"}')
        assert not presentable(error)
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("data", "is_text"), [(b"\x1b[31mFAILED\x1b[0m a test\n", True), (b"a" + b"\x01" * 9, False)])
def test_a_file_that_is_mostly_control_characters_is_no_text(data, is_text):
    source = {"type": "base64", "media_type": "text/plain", "data": base64.b64encode(data).decode()}
    assert ("left out" not in foreign_blocks.as_text({"type": "document", "source": source})) == is_text


def test_a_field_that_should_be_text_is_not_copied_for_each_level_of_what_is_in_it():
    class Unprintable(str):
        def __repr__(self):
            pytest.fail("It was copied.")

    nested = {"type": "base64", "media_type": {"type": "base64", "data": [Unprintable("a")]}}
    assert "left out" in foreign_blocks.as_text({"type": "file", "file": nested})
