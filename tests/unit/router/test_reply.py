from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines.client import ServerError
from cairn_router.protocol.reply import Reply


@st.composite
def pieces(draw):
    text = draw(st.text(min_size=1, max_size=20))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=5)))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def chunk(delta, index=0, finish_reason=None):
    return {"id": "x", "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}


@given(pieces(), pieces(), pieces())
def test_a_stream_adds_up_to_the_message_however_it_is_cut(thought, text, arguments):
    deltas = [{"role": "assistant", "content": None}]
    deltas += [{"reasoning_content": piece} for piece in thought] + [{"content": piece} for piece in text]
    for index in (0, 1):
        opening = {"index": index, "id": f"c{index}", "type": "function", "function": {"name": "read"}}
        deltas.append({"role": "assistant", "tool_calls": [opening]})
        deltas += [{"tool_calls": [{"index": index, "id": "", "function": {"arguments": a}}]} for a in arguments]
    reply = Reply(chat=True)
    for delta in deltas:
        reply.add(chunk(delta))
    assert not reply.finished
    reply.add(chunk({}, finish_reason="tool_calls"))

    function = {"name": "read", "arguments": "".join(arguments)}
    assert reply.finished
    assert reply.message == {
        "role": "assistant",
        "content": "".join(text),
        "reasoning_content": "".join(thought),
        "tool_calls": [{"id": f"c{index}", "type": "function", "function": function} for index in (0, 1)],
    }
    whole = Reply(chat=True)
    whole.add_whole(reply.whole())
    assert whole.message == reply.message


def test_choices_are_kept_apart():
    reply = Reply(chat=True)
    for index, text in [(1, "b"), (0, "a"), (1, "b")]:
        reply.add(chunk({"content": text}, index))
    assert [choice["message"]["content"] for choice in reply.whole()["choices"]] == ["a", "bb"]
    assert reply.message is None


def test_a_reply_with_only_empty_deltas_has_a_message():
    """llama.cpp gives one when the limit cuts it off inside its first character."""
    reply = Reply(chat=True)
    reply.add(chunk({}, finish_reason="length"))
    message = {"role": "assistant", "content": ""}
    assert reply.whole()["choices"] == [{"index": 0, "finish_reason": "length", "message": message}]
    assert reply.messages == [message]


@pytest.mark.parametrize(("first", "second"), [([0], "text"), ("text", [0]), (1, "text")])
def test_a_field_keeps_its_type(first, second):
    reply = Reply(chat=True)
    reply.add(chunk({"x": first}))
    with pytest.raises(msgspec.ValidationError, match="changes its type"):
        reply.add(chunk({"x": second}))


def test_text_in_content_parts_counts_toward_the_limit():
    reply, part = Reply(chat=True), {"type": "thinking", "thinking": "a" * 9_000_000}
    reply.add(chunk({"content": [part]}))
    with pytest.raises(ServerError, match="16,000,000 characters"):
        reply.add(chunk({"content": [part]}))
