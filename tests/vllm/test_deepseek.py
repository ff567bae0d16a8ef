"""DeepSeek V4's history, through vLLM's own render route. No server starts."""

import json
import os

import msgspec
import pytest

from cairn_engines.client import ServerError
from cairn_engines.interface import Target
from cairn_engines.vllm.prompt import HANDLE_FIELD
from cairn_engines.vllm.server import VllmServer
from cairn_prompt.policy import Policy, Rules
from tests.rigs.deepseek.encoder import encoder
from tests.rigs.vllm.servers import BIN, MODELS

pytest.register_assert_rewrite("tests.rigs.deepseek.history")
from tests.rigs.deepseek.history import EMPTY_BLOCK, DeepSeekHistory, chat, request, thoughts, without_tools  # noqa: E402


@pytest.fixture(scope="module")
def engine():
    routes = {"chat_path": "/v1/chat/completions/render", "tokens_field": "token_ids", "text_field": "prompt"}
    with encoder(BIN / "vllm", "in_vllm.py", MODELS / "dense", **routes) as started:

        async def read(path, body):
            started.renders += path == started.chat_path
            return json.dumps(started.post(path, json.loads(msgspec.json.encode(body)))).encode()

        async def prompt(chat):
            call = (await server.render_chat(chat)).whole(2**31)
            return json.loads(bytes(call.body[HANDLE_FIELD]["prompt_token_ids"]))

        # Prompts come from the adapter's own code, as the tokens that it would send.
        server = VllmServer(Target("", "", "", None, None, {}))
        server.read, started.prompt, started.server = read, prompt, server
        yield started


class TestOnVllm(DeepSeekHistory):
    async def test_thinking_is_on_by_default(self, engine, template):
        prompt = engine.spell(await engine.prompt(request(template, "strip", chat())))
        assert (thoughts(prompt), EMPTY_BLOCK in prompt) == (["first", "last"], False)
        assert Policy(Rules(), template).summary.startswith(
            "With tools declared, the model sees all earlier reasoning."
        )

    @pytest.mark.parametrize(("history", "earlier"), [("auto", []), ("strip", []), ("preserve", ["call", "answer"])])
    async def test_a_loop_keeps_its_reasoning_with_no_tools_declared(self, engine, template, history, earlier):
        prompt = engine.spell(await engine.prompt(request(template, history, without_tools(chat()))))
        assert (thoughts(prompt), EMPTY_BLOCK in prompt) == ([*earlier, "first", "last"], False)


async def test_a_server_that_ignores_token_ids_without_a_flag_is_found_out(engine):
    assert await engine.server.takes_tokens() == (os.environ.get("CAIRN_TEST_VLLM") == "oldest")


async def test_an_assistants_message_that_would_be_closed_and_not_continued_is_refused(engine):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]
    chat = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    with pytest.raises(ServerError, match="cannot continue"):
        await engine.server.render("/v1/chat/completions", chat)
