"""A worker chooses what a router is given to parse, and no real engine takes such templates."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cairn_prompt.probe import Refused
from cairn_router.fleet import templates
from cairn_store.catalog import WorkerEntry


async def test_a_huge_template_or_prompt_is_not_read(monkeypatch, caplog):
    huge, parsed = AsyncMock(return_value="{{a}}" * 2**20), []
    monkeypatch.setattr(templates, "JinjaTemplate", parsed.append)
    renderer, entry = SimpleNamespace(template_text=huge, apply_template=huge), WorkerEntry("w", "", "decode", "r", "")
    assert (await templates._probe(renderer, {}, entry), parsed) == (None, [])
    assert ("over 100,000 characters" in caplog.text, "renders too much" in caplog.text) == (True, True)
    assert huge.await_count < 10


def test_a_template_that_compares_every_name_with_every_text_is_refused():
    names = [f"a{number}" for number in range(200)]
    with pytest.raises(Refused, match="compares names"):
        templates.JinjaTemplate(f"{{{{ [{', '.join(names)}] == {names} }}}}")


def test_a_template_with_thousands_of_names_is_refused():
    with pytest.raises(Refused, match="over 500 names"):
        templates.JinjaTemplate(f"{{%set {','.join(f'a{n}' for n in range(501))}=1%}}")


def test_deep_expressions_are_parsed_in_linear_time():
    """Otherwise this would take twenty minutes, and so meet the test's timeout."""
    assert templates.JinjaTemplate(("{{a" + "|e" * 200 + "}}") * 240).variables >= {"a"}


async def probed(source):
    template = templates.JinjaTemplate(source)
    renderer = SimpleNamespace(template_text=AsyncMock(return_value=source), apply_template=template.render)
    return await templates._probe(renderer, {}, WorkerEntry("w", "", "decode", "r", ""))


async def test_a_result_that_would_crowd_redis_is_not_kept(caplog):
    source = (
        "{% for m in messages %}{{ m.reasoning_content if SWITCH or loop.revindex < 4 }}{{ m.content }}{% endfor %}"
    )
    assert await probed(source)
    assert await probed(source.replace("SWITCH", "k" * 20_000)) is None
    assert "too long ones" in caplog.text
