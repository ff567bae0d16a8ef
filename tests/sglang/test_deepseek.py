"""DeepSeek V4's history, through SGLang's own handler of /tokenize. No server starts."""

import json

import pytest

from cairn_engines.interface import Target
from cairn_engines.sglang.server import SglangServer
from cairn_prompt.policy import Policy, Rules
from tests.rigs.deepseek.encoder import encoder
from tests.rigs.sglang.servers import MODELS, SGLANG

pytest.register_assert_rewrite("tests.rigs.deepseek.history")
from tests.rigs.deepseek.history import ON, DeepSeekHistory, chat, request, thoughts, without_tools  # noqa: E402


@pytest.fixture(scope="module")
def engine():
    routes = {"chat_path": "/tokenize", "tokens_field": "tokens", "text_field": "text"}
    with encoder(SGLANG, "in_sglang.py", MODELS / "smollm2", **routes) as started:

        async def read(path, body):
            started.renders += "messages" in body
            return json.dumps(started.post(path, body)).encode()

        async def prompt(chat):
            return (await server.render_chat(chat)).ids.tolist()

        # Prompts come from the adapter's own code, as the tokens that it would send.
        server = SglangServer(Target("", "", "", None, None, {}))
        server.read, started.prompt = read, prompt
        yield started


class TestOnSglang(DeepSeekHistory):
    async def test_thinking_is_off_by_default(self, engine, template):
        assert await engine.prompt(request(template, "strip", chat())) == await engine.render(chat())
        assert "only while thinking is on (thinking: true)" in Policy(Rules(), template).summary

    async def test_nothing_keeps_reasoning_with_no_tools_declared(self, engine, template):
        body = without_tools(chat(**ON))
        assert thoughts(engine.spell(await engine.prompt(request(template, "preserve", body)))) == []
        assert not any(Policy(Rules("preserve"), template).promises(body).values())

    async def test_forbidding_calls_changes_nothing(self, engine, template):
        prompt = await engine.prompt(request(template, "strip", chat(tool_choice="none", **ON)))
        assert prompt == await engine.prompt(request(template, "strip", chat(**ON)))
