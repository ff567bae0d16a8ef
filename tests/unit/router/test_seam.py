import copy
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines.adapter import CannotContinue
from cairn_router.protocol.reply import Reply
from cairn_router.protocol.seam import Seam, obstacle

texts = st.text("ab \n猫", min_size=1, max_size=12)
replies = st.tuples(texts, texts, st.lists(texts, max_size=3))


def chunk(worker, finish_reason=None, **delta):
    return {"id": worker, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def stream(worker, reply, step):
    def pieces(text):
        return [text[start:end] for start, end in pairwise([*range(0, len(text), step), len(text)])]

    reasoning, content, calls = reply
    chunks = [chunk(worker, role="assistant")]
    chunks += [chunk(worker, reasoning_content=piece) for piece in pieces(reasoning)]
    chunks += [chunk(worker, content=piece) for piece in pieces(content)]
    for index, arguments in enumerate(calls):
        opening = {"index": index, "id": f"{worker}{index}", "type": "function", "function": {"name": "read"}}
        deltas = [opening, *({"index": index, "function": {"arguments": piece}} for piece in pieces(arguments))]
        chunks += [chunk(worker, tool_calls=[delta]) for delta in deltas]
    return [*chunks, chunk(worker, "stop")]


def collected(chunks):
    reply = Reply(chat=True)
    for one in copy.deepcopy(chunks):
        reply.add(one)
    return reply


def joined(first, second):
    seam = Seam(collected(first).whole())
    for one in second:
        seam.trim(one)
    return seam, first + second


@given(replies, st.integers(1, 5), st.integers(1, 5), st.data())
def test_the_client_gets_each_part_of_the_reply_once(reply, step, other_step, data):
    whole = stream("a", reply, step)
    first = whole[: data.draw(st.integers(1, len(whole) - 1))]
    seam, chunks = joined(first, stream("b", reply, other_step))
    got, expected = collected(chunks).message, collected(whole).message
    assert collected([seam.as_chunk, *chunks[len(first) :]]).message == got
    known = len(collected(first).message.get("tool_calls", ()))
    for call in expected.get("tool_calls", [])[known:]:
        call["id"] = call["id"].replace("a", "b")
    assert got == expected
    assert {one["id"] for one in chunks} == {"a"}
    assert sum("role" in one["choices"][0]["delta"] for one in chunks) == 1


@pytest.mark.parametrize(
    "other", [("Hm, no", "Yes", ["{}"]), ("Hm", "Y", ["{}"]), ("Hm", "Yes", []), ("", "Hm Yes", ["{}"])]
)
def test_another_reply_is_never_joined_on(other):
    first = stream("a", ("Hm", "Yes", ["{}"]), 1)[:-2]
    with pytest.raises(CannotContinue):
        joined(first, stream("b", other, 2))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"function": {"strict": False}}], "tool_choice": "auto", "logprobs": False}, None),
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, "it follows a grammar"),
        ({"tools": [{"function": {"strict": True}}]}, "it follows a grammar"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "the request has media"),
        ({"messages": [{"role": "assistant", "content": "It"}]}, "the request ends with the assistant's message"),
    ],
)
def test_what_stands_in_the_way(fields, cause):
    assert obstacle({"messages": [{"role": "user", "content": "Hello"}]} | fields) == cause


def test_a_worker_cannot_make_the_work_grow_with_calls_times_choices():
    def calling(count):
        return {"choices": [{"message": {"tool_calls": [{"function": {"name": "f"}}] * count}}]}

    with pytest.raises(CannotContinue, match="too long"):
        Seam(calling(257))
    with pytest.raises(CannotContinue):
        Seam(calling(256)).trim({"choices": [{"delta": {}}, {"delta": {}}]})
