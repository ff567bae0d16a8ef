"""What a caller may not set, whichever engine would read it."""

import pytest

from cairn_engines.client import ServerError
from cairn_engines.tool_choice import without_allowed_tools
from cairn_engines.vllm.media import with_scoped_media
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import MAX_CHOICES, MAX_SALT_CHARACTERS, MAX_SEQUENCES, RESERVED, check_body

PNG = "data:image/png;base64,AAAA"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read", "write", "list")]


def chat(content="hi", **fields):
    return check_body({"model": "m", "messages": [{"role": "user", "content": content}]} | fields, chat=True)


def completion(**fields):
    return check_body({"model": "m", "prompt": "hi"} | fields, chat=False)


def refusal(check, *arguments, **fields):
    with pytest.raises(ApiError) as raised:
        check(*arguments, **fields)
    assert raised.value.status == 400
    return raised.value.message


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("check", [chat, completion])
def test_a_field_is_refused_by_name_unless_it_asks_for_nothing(check):
    for name in RESERVED.refused:
        assert f"`{name}` may not be set" in refusal(check, **{name: [1]})
        assert all(check(**{name: nothing}) == check() for nothing in (None, False, "", [], {}))
    assert check(**dict.fromkeys(RESERVED.dropped, 1)) == check()


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "padding", "tokenizer_kwargs"])
def test_a_template_argument_that_is_the_engines_own_is_refused(name):
    assert f"`chat_template_kwargs.{name}`" in refusal(chat, chat_template_kwargs={"enable_thinking": True, name: "x"})


@pytest.mark.parametrize("value", [2**31 - 1, -(2**31) - 1, "99999999", 1e9, {"a": 1}])
def test_a_size_is_bounded_however_it_is_spelled(value):
    for name in RESERVED.limits:
        assert f"`{name}` must" in refusal(chat, **{name: value})


def test_usual_sizes_are_passed_on():
    usual = {"logprobs": True, "top_logprobs": 20, "n_probs": None, "repeat_last_n": -1, "dry_sequence_breakers": [":"]}
    assert chat(**usual) == chat() | usual


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"prompt": [1, -1]}, "$.prompt[1]"),
        ({"prompt": [[2**31]]}, "$.prompt[0][0]"),
        ({"prompt": [[]]}, "$.prompt[0]"),
        ({"stop_token_ids": ["7"]}, "$.stop_token_ids[0]"),
        ({"n": MAX_CHOICES + 1}, "$.n"),
        ({"prompt": ["a"] * (MAX_SEQUENCES // 2 + 1), "n": 2}, "`prompt` and `n`"),
        ({"cache_salt": "a" * (MAX_SALT_CHARACTERS + 1)}, "$.cache_salt"),
        ({"best_of": MAX_CHOICES + 1}, "$.best_of"),
        ({"prompt": ["a"] * (MAX_SEQUENCES // 2 + 1), "best_of": 2}, "`prompt` and `n`"),
        ({"prompt": ["a"] * 100, "stop": "a" * 2**20}, "Lower `n`"),
        ({"stop": "a" * 2**14}, "`stop` is over"),
        ({"stop": ["a"] * 2**13}, "`stop` is over"),
        ({"stop_token_ids": [1] * 2**13}, "`stop_token_ids` is over"),
        ({"bad_words": ["a " * 2**13]}, "`bad_words` is over"),
        ({"samplers": ["penalties"] * 17}, "`samplers`"),
        ({"cache_salt": ["a"]}, "$.cache_salt"),
    ],
)
def test_a_value_out_of_range_is_refused_with_its_place(fields, place):
    assert place in refusal(completion, **fields)


def test_a_medium_is_named_by_its_bytes_alone():
    named = {"type": "image_url", "image_url": {"url": PNG, "content_hash": "sha256:0"}, "uuid": "logo"}
    assert chat([named]) == chat([{"type": "image_url", "image_url": {"url": PNG}}])
    for kind in ("image_url", "video_url", "audio_url", "input_audio", "input_image"):
        for empty in (None, {}, {"url": ""}):
            assert "`uuid` alone" in refusal(chat, [{"type": kind, kind: empty, "uuid": "logo"}])


def test_tensors_are_refused_as_content_and_as_reasoning():
    assert "`image_embeds`" in refusal(chat, [{"type": "image_embeds", "image_embeds": "AAAA"}])
    thought = {"role": "assistant", "content": "", "reasoning": {"type": "prompt_embeds", "data": "AAAA"}}
    assert "`prompt_embeds`" in refusal(chat, messages=[thought])


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": "any", "tools": TOOLS},
        {"tool_choice": {"type": "function"}, "tools": TOOLS},
        {"tool_choice": TOOLS[0], "tools": TOOLS[1:]},
        {"tool_choice": allowed("auto", *TOOLS), "tools": TOOLS[1:]},
        {"tool_choice": allowed("required"), "tools": TOOLS},
    ],
)
def test_a_tool_choice_that_cannot_be_met_is_refused(fields):
    assert "tool_choice" in refusal(chat, **fields)


def test_allowed_tools_are_respelled_where_that_means_the_same():
    def respelled(choice):
        return without_allowed_tools(chat(tools=TOOLS, tool_choice=choice))["tool_choice"]

    assert respelled(allowed("required", *TOOLS)) == "required"
    assert respelled(allowed("required", TOOLS[1])) == TOOLS[1]
    assert respelled(allowed("auto")) == "none"
    with pytest.raises(ServerError, match="allowed_tools"):
        respelled(allowed("auto", TOOLS[1]))


def test_an_image_in_the_spelling_of_responses_is_scoped_like_any_other():
    body = chat([{"type": "input_image", "image_url": PNG}])
    one, other = (with_scoped_media(body, scope)["messages"][0]["content"][0]["uuid"] for scope in "ab")
    assert one != other
