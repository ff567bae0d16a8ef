import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_prompt.canonical import canonical_head, canonical_message, sorted_json
from cairn_prompt.chain import chat_chain, text_chain
from cairn_prompt.scope import CacheScope

texts = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=20)
messages = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool"]), "content": texts})
arguments = st.dictionaries(texts, st.none() | st.booleans() | st.integers(-(2**53), 2**53) | texts, max_size=4)
USER = {"role": "user", "content": "hi"}


def call(arguments, call_id="c1"):
    function = {"name": "read", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": call_id, "function": function}]}


@given(st.lists(messages, min_size=1), messages)
def test_the_next_request_holds_the_link_that_followed_the_reply(history, reply):
    before = chat_chain(CacheScope("t", "m"), {"messages": history})
    after = chat_chain(CacheScope("t", "m"), {"messages": [*history, reply, USER]})
    assert after.links[:-1] == before.after(reply).links


@given(texts, texts)
def test_how_a_client_echoes_text_and_reasoning_does_not_matter(text, thought):
    spellings = [
        {"content": text},
        {"content": f"\n{text} ", "tool_calls": [], "refusal": None},
        {"content": [{"type": "text", "text": text}]},
        {"content": text, "reasoning_content": thought},
        {"content": text, "reasoning": thought},
        {"content": f"<think>{thought}</think>\n\n{text}"},
    ]
    assert len({canonical_message({"role": "assistant", **spelling}) for spelling in spellings}) == 1


@given(arguments)
def test_how_a_client_spells_arguments_does_not_matter(values):
    spellings = [json.dumps(values), json.dumps(values, indent=2, sort_keys=True, ensure_ascii=False), values]
    assert len({canonical_message(call(spelling)) for spelling in spellings}) == 1


def test_other_changes_that_mean_nothing():
    assert canonical_message(call('{"n": 1.0}')) == canonical_message(call('{"n":1}') | {"content": ""})
    assert canonical_message(USER | {"role": "developer"}) == canonical_message(USER | {"role": "system"})


def test_changes_that_mean_something():
    def image(data):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data}}]}

    different = [
        *(call('{"n": 1}'), call('{"n": 2}'), call('{"n": 1}', "c2"), call("[" * 20_000)),
        *(USER, USER | {"role": "tool"}, USER | {"content": "<think>a</think>hi"}, image("data:1"), image("data:2")),
    ]
    assert len(set(map(canonical_message, different))) == len(different)


@pytest.mark.parametrize(
    ("team", "model", "change"),
    [
        ("other", "m", {}),
        ("t", "other", {}),
        ("t", "m", {"tools": [{"type": "function"}]}),
        ("t", "m", {"reasoning_effort": "high"}),
        ("t", "m", {"chat_template_kwargs": {"preserve_thinking": True}}),
    ],
)
def test_no_link_is_shared_across_teams_models_tools_or_settings(team, model, change):
    body = {"messages": [{"role": "system", "content": "s"}, USER]}
    one, other = chat_chain(CacheScope("t", "m"), body), chat_chain(CacheScope(team, model), body | change)
    assert not {one.system.digest, one.tip.digest} & {other.system.digest, other.tip.digest}


def test_sampling_does_not_change_the_chain():
    assert chat_chain(CacheScope("t", "m"), {"messages": [USER]}) == chat_chain(
        CacheScope("t", "m"), {"messages": [USER], "temperature": 0}
    )


def test_a_session_belongs_to_its_team():
    assert text_chain(CacheScope("a", "m"), "x").session("s") != text_chain(CacheScope("b", "m"), "x").session("s")


@given(st.integers(512, 3000), texts)
def test_a_raw_prompt_that_grows_keeps_its_tip(length, more):
    assert (
        text_chain(CacheScope("t", "m"), "x" * length).tip
        in text_chain(CacheScope("t", "m"), "x" * length + more).links
    )


@given(texts)
def test_settings_tell_conversations_apart_and_add_nothing_to_their_size(padding):
    plain, padded = (
        chat_chain(CacheScope("t", "m"), {"messages": [USER]} | settings).tip
        for settings in ({}, {"chat_template_kwargs": {"unused": padding}})
    )
    assert (plain.size == padded.size, plain.digest == padded.digest) == (True, False)


@given(st.integers(1, 100_000))
def test_a_thinking_part_takes_nothing_from_a_historys_size(length):
    text = {"type": "text", "text": "Done."}
    plain, thoughtful = (
        chat_chain(CacheScope("t", "m"), {"messages": [USER, {"role": "assistant", "content": parts}, USER]}).tip
        for parts in ([text], [{"type": "thinking", "thinking": "a" * length}, text])
    )
    assert thoughtful == plain


@given(st.lists(st.dictionaries(texts, texts, max_size=3), max_size=4))
def test_a_head_is_the_sorted_json_of_each_tool_as_stored_records_have_it(tools):
    encoded = sorted(msgspec.json.encode(tool, order="sorted").decode() for tool in tools)
    assert canonical_head({"tools": tools}) == msgspec.json.encode([{}, encoded])


@given(st.recursive(st.floats() | texts, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=9))
def test_keys_are_in_the_order_that_stored_digests_have(value):
    assert sorted_json(value) == msgspec.json.encode(value, order="sorted")


def test_many_keys_that_are_all_but_sorted_crash_nothing():
    names = [f"{number:06}" for number in range(100_000)]
    chains = (
        chat_chain(
            CacheScope("t", "m"), {"messages": [call(fields)], "tools": [fields], "chat_template_kwargs": fields}
        )
        for fields in map(dict.fromkeys, (names, names[-1:] + names[:-1]))
    )
    assert len({chain.tip for chain in chains}) == 1
