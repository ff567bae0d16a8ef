import json

import pytest

from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import MAX_MESSAGES, check_body, decode_body

USER = {"role": "user", "content": "hi"}


def chat(**fields):
    return json.dumps({"model": "m", "messages": [USER]} | fields).encode()


def test_unknown_fields_keep_their_order_and_engine_controls_go():
    body = check_body(decode_body(chat(z={"b": 1, "a": 2}, id_slot=3, a=1, cache_salt=None, lora=[])), chat=True)
    assert json.dumps(body).encode() == chat(z={"b": 1, "a": 2}, a=1)


def test_inline_media_is_let_through():
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    ]
    assert (
        check_body(decode_body(chat(messages=[USER | {"content": parts}])), chat=True)["messages"][0]["content"]
        == parts
    )


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    body = check_body(decode_body(chat(messages=[USER | {"content": "a\ud83d b 😀 \\ud83d"}])), chat=True)
    assert body["messages"][0]["content"] == "a\ufffd b 😀 \\ud83d"


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b'{"model": NaN}', "not valid JSON"),
        (b"[" * 100_000, "nested more than 128 deep"),
        (b"[]", "Expected `object`"),
        (b'{"messages": [{"role": "user"}]}', "`model`"),
        (chat(messages=[]), "$.messages"),
        (chat(messages=[USER] * (MAX_MESSAGES + 1)), "20,000 messages"),
        (chat(messages=[{"content": "hi"}]), "`role`"),
        (chat(messages=[USER | {"role": "robot"}]), "'robot'"),
        (chat(messages=[USER | {"content": 5}]), "$.messages[0].content"),
        (chat(messages=[USER | {"content": [{"type": "text"}]}]), "has no `text`"),
        (chat(messages=[USER | {"tool_calls": ["x"]}]), "$.messages[0].tool_calls[0]"),
        (chat(messages=[USER | {"content": [{"type": "image_url", "image_url": {"url": "file:///a"}}]}]), "data: URL"),
        (chat(messages=[USER | {"content": [{"type": "input_audio", "input_audio": {"data": "file:///a"}}]}]), "data:"),
        (chat(messages=[USER | {"content": [{"type": "image_url", "image_url": {"url": "a/b.png"}}]}]), "data: URL"),
        (chat(stream="yes"), "$.stream"),
        (chat(tools={}), "$.tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused_with_its_cause(raw, cause):
    with pytest.raises(ApiError) as refusal:
        check_body(decode_body(raw), chat=True)
    assert refusal.value.status == 400
    assert cause in refusal.value.message


def test_a_byte_order_mark_is_ignored():
    assert decode_body(b"\xef\xbb\xbf" + chat()) == decode_body(chat())


def test_a_reply_as_the_official_sdk_dumps_it_has_no_null_for_its_calls():
    messages = [{"role": "assistant", "content": "Yes", "tool_calls": None}, {"role": "user", "content": "Go on"}]
    assert "tool_calls" not in check_body({"model": "m", "messages": messages}, chat=True)["messages"][0]
