import asyncio

import jinja2
import pytest

from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.probe import Keeps, Refused
from tests.rigs.templates import vendor_templates

LOOP_ONLY, ALL, NOTHING = Keeps(current_loop=True), Keeps(True, True, True), Keeps()
CONTENT = ("reasoning_content",)


async def behaviour(name, tools=True):
    template = await JinjaTemplate(vendor_templates()[name]).probe()
    return template.with_tools if tools else template.without_tools


def switches(behaviour):
    return {switch.name: switch.preserve for switch in behaviour.switches}


@pytest.mark.parametrize(
    ("names", "fields", "keeps", "switch"),
    [
        ("qwen3 qwen3_5_think glm4moe", CONTENT, LOOP_ONLY, {}),
        ("qwen3_6", CONTENT, LOOP_ONLY, {"preserve_thinking": True}),
        ("qwen3_8", CONTENT, ALL, {"preserve_thinking": True}),
        ("glm4_7 glm5", CONTENT, LOOP_ONLY, {"clear_thinking": False}),
        ("glm5_3", CONTENT, ALL, {"clear_thinking": False}),
        ("nemotron_3_nano", CONTENT, LOOP_ONLY, {"truncate_history_thinking": False}),
        ("gemma4_v10", (*CONTENT, "reasoning"), LOOP_ONLY, {"preserve_thinking": True}),
        ("gptoss", ("thinking",), LOOP_ONLY, {}),
        ("deepseekv4_1_flash", (*CONTENT, "thinking"), ALL, {}),
        ("laguna_v3", (*CONTENT, "reasoning"), NOTHING, {}),
        ("smollm2 llama3_1 qwen3_coder", (), NOTHING, {}),
    ],
)
async def test_known_templates(names, fields, keeps, switch):
    for name in names.split():
        found = await behaviour(name)
        assert (found.reasoning_fields, found.keeps, switches(found)) == (fields, keeps, switch)


@pytest.mark.parametrize(("name", "first"), [("qwen3_6", True), ("glm5", True), ("qwen3", False), ("smollm2", False)])
async def test_whether_the_tools_come_before_the_system_prompt(name, first):
    assert (await JinjaTemplate(vendor_templates()[name]).probe()).tools_first == first


async def test_a_switch_that_keeps_only_the_reasoning_of_tool_calls():
    [switch] = (await behaviour("gemma4_v10")).switches
    assert switch.keeps == Keeps(earlier_calls=True, current_loop=True)


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "deepseekv4_1_flash_1017"])
async def test_a_template_that_keeps_reasoning_only_when_tools_are_declared(name):
    found = await behaviour(name, tools=False)
    assert (found.keeps.earlier, switches(found)) == (0, {"drop_thinking": False})


async def test_names_that_no_template_has_used_are_found():
    renamed = vendor_templates()["glm5"].replace("clear_thinking", "tidy").replace("reasoning_content", "inner_thought")
    found = (await JinjaTemplate(renamed).probe()).with_tools
    assert (found.reasoning_fields, switches(found)) == (("inner_thought",), {"tidy": False})


@pytest.mark.slow
async def test_every_vendors_template_gets_an_answer():
    found = {name: await behaviour(name) for name in vendor_templates()}
    assert len(found) == 108
    reading = {name for name, text in vendor_templates().items() if "reasoning_content" in text}
    assert {name for name in reading if not found[name].reasoning_fields} == set()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for m in messages %}", "line 1"),
        ("{{ messages | no_such_filter }}", "line 1: No filter"),
        pytest.param("{{" + "(" * 5000, "recursion", id="nested too deep"),
        ("Just some text.", "does not render a user's message"),
        ("{{ raise_exception('Never.') }}", "Never."),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
async def test_what_cannot_be_rendered_is_refused(source, cause):
    with pytest.raises(Refused, match=cause):
        await JinjaTemplate(source).probe()


@pytest.mark.parametrize(
    "source",
    ["{% set a = 7 ** 8 > 1 %}", "{{ 7 ** 8 }}", "{{ ([] == []) ** ({} == {}) }}", "{% if 7 ** 8 %}{% endif %}"],
)
def test_finding_variables_evaluates_nothing(source, monkeypatch):
    computed = []
    monkeypatch.setitem(jinja2.nodes._binop_to_func, "**", lambda *operands: computed.append(operands) or 1)
    template = JinjaTemplate(source + "{% for one in messages %}{{ one if tidy }}{% endfor %}")
    assert (template.variables, computed) == ({"tidy"}, [])
    asyncio.run(template.render({"messages": []}))
    assert computed
