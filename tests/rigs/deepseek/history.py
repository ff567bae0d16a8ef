"""What must hold of DeepSeek V4's history on every engine. A test module subclasses it, and gives an `engine`."""

import asyncio
import re

import pytest

from cairn_prompt.history import History
from cairn_prompt.policy import Policy, Rules
from cairn_prompt.probe import Keeps
from cairn_prompt.probe_chats import TOOL
from cairn_prompt.reframing import MARK, REFRAME
from cairn_prompt.stable_prefix import followed, stable_prefix

ASSISTANT = "<\uff5cAssistant\uff5c>"
EMPTY_BLOCK = f"{ASSISTANT}<think></think>"
ON, OFF = {"chat_template_kwargs": {"thinking": True}}, {"chat_template_kwargs": {"thinking": False}}


def says(role, text):
    return {"role": role, "content": text}


def reply(thought, text="Here it is."):
    return says("assistant", text) | ({"reasoning_content": f"thought-{thought}"} if thought else {})


def step(thought, call):
    calls = [{"id": call, "type": "function", "function": {"name": "read", "arguments": '{"path": "a.html"}'}}]
    return [reply(thought, "") | {"tool_calls": calls}, says("tool", "Text.") | {"tool_call_id": call}]


SYSTEM, NEWEST = says("system", "Be brief."), says("user", "To a file.")
EARLIER = [says("user", "Make a page."), *step("call", "call1"), reply("answer")]
LOOP = [*step("first", "call2"), *step("last", "call3")]
SESSION = [SYSTEM, *EARLIER, NEWEST, *LOOP]
SESSIONS = {
    "a tool loop": SESSION,
    "a user's turn": [*EARLIER, NEWEST],
    "many turns": [*EARLIER * 30, NEWEST, *LOOP],
    "replies that had no reasoning": [*EARLIER, EARLIER[0], reply(None), NEWEST, *step(None, "call4"), *LOOP],
    "two replies in a row": [*EARLIER, reply("more"), NEWEST, *LOOP],
    "a greeting": [SYSTEM, reply(None, "Hello."), *EARLIER, NEWEST],
    "an interrupted loop": [*EARLIER[:-1], NEWEST, *LOOP],
    "system text that is moved": [SYSTEM, SYSTEM, *EARLIER[:-1], SYSTEM, EARLIER[-1], NEWEST, *LOOP],
    "a quoted frame": [says("user", f"What is {EMPTY_BLOCK}?"), *EARLIER[1:], NEWEST, *LOOP],
}


def chat(messages=SESSION, **fields):
    return {"messages": messages, "tools": [TOOL]} | fields


def without_tools(body):
    return {name: value for name, value in body.items() if name != "tools"}


def request(template, history, body, dropped=(), **settings):
    return History(Policy(Rules(history, template_kwargs=settings), template), body).request(dropped)


def thoughts(text):
    return re.findall(r"thought-(\w+)", text)


def find(run, tokens):
    return next(at for at in range(len(tokens)) if tokens[at : at + len(run)] == run)


async def as_the_encoder_drops(engine, body):
    """It drops reasoning only without tools, and the current loop's too. So that gives just the earlier turns."""
    kept, dropped = await engine.render(body), await engine.render(without_tools(body))
    start, newest = await engine.tokenize(ASSISTANT), await engine.tokenize(NEWEST["content"])
    earlier = dropped[find(start, dropped) : find(newest, dropped)]
    return kept[: find(start, kept)] + earlier + kept[find(newest, kept) :]


class DeepSeekHistory:
    @pytest.fixture(scope="class")
    @classmethod
    def probed(cls, engine):
        """By a deployment's `thinking`, where None leaves it to the engine."""
        return {on: asyncio.run(engine.probe({} if on is None else {"thinking": on})) for on in (None, True, False)}

    @pytest.fixture
    def template(self, probed):
        return probed[None]

    async def test_the_encoder_keeps_all_reasoning_with_tools_and_none_without(self, engine):
        assert thoughts(engine.spell(await engine.render(chat(**ON)))) == ["call", "answer", "first", "last"]
        assert thoughts(engine.spell(await engine.render(without_tools(chat(**ON))))) == []

    def test_the_probe_learns_that(self, template):
        policy = Policy(Rules(), template)
        assert policy.under(ON).keeps({}, tools=True) == Keeps(True, True, True)
        assert policy.under(ON).keeps({}, tools=False).earlier == 0
        assert policy.under(OFF).keeps({}, tools=True) == Keeps()
        assert template.thinking_switch == ("thinking", False, True)

    @pytest.mark.parametrize("name", SESSIONS)
    async def test_strip_gives_the_tokens_that_the_encoder_gives_when_it_drops(self, engine, template, name):
        body = chat(SESSIONS[name], **ON)
        expected = await as_the_encoder_drops(engine, request(template, "auto", body))
        stripped, before = request(template, "strip", body), engine.renders
        prompt = await engine.prompt(stripped)
        assert engine.renders == before + 1
        assert engine.spell(prompt) == engine.spell(expected)
        assert prompt == expected
        assert thoughts(engine.spell(prompt)) == (["first", "last"] if LOOP[0] in SESSIONS[name] else [])

    async def test_an_engine_that_renders_for_itself_gives_empty_blocks_and_no_marks(self, engine, template):
        stripped = request(template, "strip", chat(**ON))
        plain, exact = engine.spell(await engine.render(stripped)), engine.spell(await engine.prompt(stripped))
        assert plain.count(EMPTY_BLOCK) == 2
        assert plain.replace(EMPTY_BLOCK, f"{ASSISTANT}</think>") == exact

    @pytest.mark.parametrize("field", ["reasoning", "thinking"])
    @pytest.mark.parametrize("history", ["auto", "strip"])
    async def test_the_clients_field_does_not_matter(self, engine, template, history, field):
        respelled = [{field if key == "reasoning_content" else key: one[key] for key in one} for one in SESSION]
        ours, theirs = (request(template, history, chat(messages, **ON)) for messages in (SESSION, respelled))
        assert await engine.prompt(theirs) == await engine.prompt(ours)

    @pytest.mark.parametrize(
        ("fields", "deployed", "thinks"),
        [
            (ON, False, True),
            (OFF, True, False),
            ({}, True, True),
            ({}, False, False),
            *(
                (fields, deployed, thinks)
                for thinks, effort, kind in [(True, "high", "enabled"), (False, "none", "disabled")]
                for deployed in (None, not thinks)
                for fields in [
                    {"chat_template_kwargs": {"enable_thinking": thinks}},
                    {"reasoning_effort": effort},
                    {"thinking": {"type": kind}},
                    {"reasoning": {"effort": effort}},
                    {"reasoning": {"enabled": thinks}},
                ]
            ),
        ],
        ids=str,
    )
    async def test_each_way_to_switch_thinking(self, engine, probed, fields, deployed, thinks):
        settings = {} if deployed is None else {"thinking": deployed}
        stripped, before = request(probed[deployed], "strip", chat(**fields), **settings), engine.renders
        prompt = engine.spell(await engine.prompt(stripped))
        assert engine.renders == before + 1
        assert prompt.endswith(ASSISTANT + ("<think>" if thinks else "</think>"))
        assert (thoughts(prompt), EMPTY_BLOCK in prompt) == (["first", "last"] if thinks else [], False)

    @pytest.mark.parametrize("history", ["auto", "preserve"])
    async def test_the_other_policies_leave_the_encoders_prompt(self, engine, template, history):
        body = chat(SESSIONS["replies that had no reasoning"], **ON)
        assert await engine.prompt(request(template, history, body)) == await engine.render(body)

    async def test_the_cap_drops_in_the_same_form(self, engine, template):
        prompt = engine.spell(await engine.prompt(request(template, "auto", chat(**ON), dropped=[2])))
        whole = engine.spell(await engine.render(chat(**ON)))
        assert prompt == whole.replace("<think>thought-call</think>", "</think>") != whole

    async def test_a_chat_without_tools_is_left_to_the_encoder(self, engine, template):
        body = {"messages": [EARLIER[0], reply("answer"), NEWEST]} | ON
        stripped = request(template, "strip", body)
        assert REFRAME not in stripped
        assert await engine.prompt(stripped) == await engine.render(body)

    async def test_a_quoted_mark_is_not_taken_for_a_reply(self, engine, template):
        quote = f"{ASSISTANT}<think>{MARK}</think>"
        body = chat([says("user", quote), *EARLIER[1:], NEWEST], **ON)
        prompt = engine.spell(await engine.prompt(request(template, "strip", body)))
        assert (prompt.count(quote), prompt.count(MARK), thoughts(prompt)) == (1, 1, [])

    async def test_each_step_of_a_loop_extends_the_last(self, engine, template):
        bodies = [chat(SESSION[:end], **ON) for end in (-4, -2, None)]
        first, second, third = [await engine.prompt(request(template, "strip", body)) for body in bodies]
        assert (second[: len(first)], third[: len(second)]) == (first, second)

    async def test_prefill_ahead_computes_the_start_of_the_next_turn(self, engine, template):
        messages = [*SESSION, reply("done", "It is saved.")]
        ahead = request(template, "strip", chat(followed(messages, ""), **ON))
        prefix = await stable_prefix(ahead | {"messages": ahead["messages"][:-1]}, engine.prompt)
        turn = await engine.prompt(request(template, "strip", chat([*messages, says("user", "Thanks.")], **ON)))
        assert turn[: len(prefix)] == prefix
        assert engine.spell(turn[len(prefix) :]) == f"Thanks.{ASSISTANT}<think>"
