"""With characters for tokens. tests/vllm and tests/sglang have the engines' own encoders."""

import msgspec
import pytest

from cairn_prompt.history import History
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.policy import Policy, Rules
from cairn_prompt.probe import PROBE_VERSION
from cairn_prompt.probe_chats import TOOL
from cairn_prompt.reframing import MARK, REFRAME, Frame, reframed, with_reframing
from cairn_store.templates import ProbeResult
from tests.rigs.templates import vendor_templates

KEEPS_WITH_TOOLS = """
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == "assistant" %}{{ "(" ~ m.reasoning_content ~ ")" if tools else "-" }}{% endif %}{{ m.content }}
{%- endfor %}"""
QUESTION = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A", "reasoning_content": "R"}
CHAT = {"messages": [QUESTION, REPLY, QUESTION, REPLY, {"role": "tool", "content": "T"}], "tools": [TOOL]}


async def tokenize(text):
    return list(map(ord, text))


async def swapped(jinja, request, tokenize_frame=tokenize):
    async def render(chat):
        assert REFRAME not in chat
        return await tokenize(await jinja.render(chat))

    tokens = await reframed(request, render, tokenize_frame)
    return tokens and "".join(map(chr, tokens))


async def stripped(jinja, chat=CHAT):
    return History(Policy(Rules("strip"), await jinja.probe()), chat).request()


async def test_frames_that_no_vendor_has_used_are_learned():
    jinja = JinjaTemplate(KEEPS_WITH_TOOLS)
    request = await stripped(jinja)
    assert await jinja.render(request) == "[user]Q[assistant]()A[user]Q[assistant](R)A[tool]T"
    assert await swapped(jinja, request) == "[user]Q[assistant]-A[user]Q[assistant](R)A[tool]T"


async def test_deepseeks_jinja_template_gets_its_own_form():
    jinja = JinjaTemplate(vendor_templates()["deepseekv4_1_flash"])
    messages = [QUESTION, REPLY, REPLY, QUESTION]
    prompt = await swapped(jinja, await stripped(jinja, CHAT | {"messages": messages}))
    own = await jinja.render({"messages": messages})
    assert prompt.endswith(own[own.index("Q<") :])


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(KEEPS_WITH_TOOLS.replace('"-"', '"()"'), id="drops to an empty block"),
        pytest.param(KEEPS_WITH_TOOLS.replace("if tools", "if true"), id="never drops"),
        pytest.param(KEEPS_WITH_TOOLS.replace('"-"', "loop.index"), id="has no fixed frame"),
        pytest.param(KEEPS_WITH_TOOLS.replace('"-"', '"-" * 99'), id="would lengthen the prompt"),
    ],
)
async def test_nothing_is_swapped_unless_that_gives_the_templates_own_form(source):
    jinja = JinjaTemplate(source)
    assert (await jinja.probe()).with_tools.keeps.earlier == 2
    assert REFRAME not in await stripped(jinja)


@pytest.mark.parametrize("frame", [f"[user]({MARK})", f"Q[assistant]({MARK})"])
async def test_a_mark_that_is_left_over_never_reaches_the_model(frame):
    chat = CHAT | {"messages": [QUESTION, REPLY, REPLY, QUESTION]}
    request = with_reframing(chat, "reasoning_content", [1, 2], [Frame(frame, "-")])
    assert await swapped(JinjaTemplate(KEEPS_WITH_TOOLS), request) is None


async def test_a_workers_tokenizer_cannot_lengthen_the_prompt():
    async def inflating(text):
        return await tokenize(text if MARK in text else text * 99)

    jinja = JinjaTemplate(KEEPS_WITH_TOOLS)
    assert await swapped(jinja, await stripped(jinja), inflating) is None


def test_a_client_cannot_ask_for_a_swap():
    assert History(Policy(Rules(), None), CHAT | {REFRAME: "anything"}).request() == CHAT


async def test_stored_results_open_with_and_without_frames():
    result = ProbeResult(await JinjaTemplate(KEEPS_WITH_TOOLS).probe())
    document = msgspec.json.decode(msgspec.json.encode(result))
    assert msgspec.convert(document, ProbeResult) == result
    assert document["template"].pop("frames")
    document["template"]["probe_version"] = 2
    earlier = msgspec.convert(document, ProbeResult).template
    assert (earlier.frames, earlier.probe_version < PROBE_VERSION) == ((), True)
