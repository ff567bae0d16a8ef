"""DeepSeek V4's history, through SGLang's own handler of /tokenize. No server starts."""

import pytest
from tests.rigs.sglang.server import SGLANG

from cairn_prompt.policy import Policy, Rules
from tests.rigs.deepseek.encoder import encoder
from tests.rigs.templates import CACHE

pytest.register_assert_rewrite("tests.rigs.deepseek.history")
from tests.rigs.deepseek.history import ON, DeepSeekHistory, chat, request, thoughts, without_tools  # noqa: E402


@pytest.fixture(scope="module")
def engine():
    routes = {"chat_path": "/tokenize", "tokens_field": "tokens", "text_field": "text"}
    with encoder(SGLANG, "in_sglang.py", CACHE / "sglang" / "models" / "smollm2", **routes) as started:
        yield started


class TestOnSglang(DeepSeekHistory):
    async def test_thinking_is_off_by_default(self, engine, template):
        assert await engine.prompt(request(template, "strip", chat())) == await engine.render(chat())
        assert "only while thinking is on (thinking: true)" in Policy(Rules(), template).summary

    async def test_nothing_keeps_reasoning_with_no_tools_declared(self, engine, template):
        body = without_tools(chat(**ON))
        assert thoughts(engine.spell(await engine.prompt(request(template, "preserve", body)))) == []
        assert not any(Policy(Rules("preserve"), template).promises(body).values())

    async def test_forbidding_calls_is_like_declaring_no_tools(self, engine, template):
        prompt = await engine.prompt(request(template, "strip", chat(tool_choice="none", **ON)))
        assert prompt == await engine.render(without_tools(chat(**ON)))
