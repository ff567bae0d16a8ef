import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_prompt.arguments import arguments_in, with_arguments
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.unfinished import ToolCall, Unfinished, Writer, completions, written
from tests.rigs.templates import vendor_templates

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@given(st.dictionaries(st.text(), values, max_size=3), st.booleans())
def test_json_that_is_cut_anywhere_has_two_completions_that_part_at_the_cut(arguments, ascii_only):
    text = json.dumps(arguments, ensure_ascii=ascii_only)
    for end in range(1, len(text)):
        one, other, _ = completions(text[:end])
        assert one != other
        assert isinstance(json.loads(one), dict)
        assert isinstance(json.loads(other), dict)
        # At most a surrogate pair's escapes, less one character, are left to be written again.
        assert one.startswith(text[: max(0, end - 11)])


@pytest.mark.parametrize("text", ["[1", "hello", '{"a": 1}}', '{"a" 1'])
def test_what_is_not_the_start_of_an_object_has_none(text):
    assert completions(text) is None


async def text_of(template, reply):
    source = JinjaTemplate(vendor_templates()[template])

    async def render(chat):
        """Engines give a template the arguments as an object."""
        parsed = [with_arguments(one, list(map(json.loads, arguments_in(one)))) for one in chat["messages"]]
        return await source.render({"messages": parsed})

    async def encode(text):
        return re.findall(r"</?\|?\w+\|?>?|\w+|.", text, re.DOTALL)

    async def spell(tokens):
        return "".join(tokens)

    chat = {"messages": [{"role": "user", "content": "Hello"}]}
    return await written(reply, "reasoning_content", chat, await render(chat), Writer(render, encode, spell))


def calling(arguments):
    return Unfinished("Hm.", "", (ToolCall("call_1", "read", arguments),))


CALL = "Hm.\n</think>\n\n<tool_call>\n"


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        ("qwen3_6", Unfinished("Let me\n"), "Let me"),
        ("qwen3_6", Unfinished("Hm.\n", "\n\nIt is "), "Hm.\n</think>\n\nIt is "),
        ("qwen3_6", calling(""), CALL + "<function=read>\n"),
        ("qwen3_6", calling('{"path": "a\\nb\\u00'), CALL + "<function=read>\n<parameter=path>\na\nb"),
        ("qwen3_6", calling('{"line": 12'), CALL + "<function=read>\n<parameter=line>\n12"),
        ("qwen3_6", calling('{"line": 0'), CALL + "<function=read>\n<parameter=line>\n0"),
        ("qwen3_6", calling("{}"), CALL + "<function=read>\n</function>\n</tool_call>"),
        ("qwen3", Unfinished("Let me"), "<think>\nLet me"),
        ("qwen3", calling('{"path": "no'), "<think>\n" + CALL + '{"name": "read", "arguments": {"path": "no'),
        ("qwen2_5", Unfinished(content="It is"), "It is"),
        ("qwen2_5", Unfinished("Let me"), None),
    ],
)
async def test_the_text_ends_where_the_model_was(template, reply, text):
    assert await text_of(template, reply) == text
