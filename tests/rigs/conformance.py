"""The conformance suite. Each engine's tier subclasses `Conformance`, and gives it a `subject` on the real engine.

What an engine is expected to do is read from the table in docs/engines.md, which has a test here for each row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import openai
import pytest
import requests

from cairn_bench.workload import READ_TOOL
from tests.rigs.agent import FRAME, Agent, sdk, words
from tests.rigs.script import REASONING_TOKENS
from tests.rigs.services import ROOT, Service

ROWS = set()


@dataclass
class Subject:
    """The scripted model with the Qwen3.6 template, behind a router, with a prefill worker if the engine has those."""

    column: str
    router: Service
    settle: Callable[[], object]
    """Waits until the engines are idle."""
    match_unit: int = 1

    def agent(self, system_tokens=200):
        return Agent(self.router.url, words(system_tokens))

    def post(self, path, body):
        return requests.post(self.router.url + path, json=body)


@cache
def table():
    """For each row's name, its cell in each engine's column."""
    page = (ROOT / "docs/engines.md").read_text().split("\n## ")[0]
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line[:1] == "|")
    return {name: dict(zip(head[1:], cells, strict=True)) for name, *cells in rows}


def row(name):
    """The test returns what the engine did, in the table's words, or as True or False for yes or no."""
    ROWS.add(name)

    def checked(observe):
        def test(self, subject):
            seen = observe(self, subject)
            assert {True: "yes", False: "no"}.get(seen, seen) == table()[name][subject.column]

        return test

    return checked


def tool(name):
    return {"type": "function", "function": READ_TOOL["function"] | {"name": name}}


def cached_tokens(agent, **options):
    reply = sdk(agent.url).chat.completions.create(**agent.request(max_tokens=1), **options)
    return reply.usage.prompt_tokens_details.cached_tokens


def asked_once(subject, **options):
    agent = subject.agent(600)
    agent.messages.append({"role": "user", "content": words(200)})
    cached_tokens(agent, **options)
    return agent


class Conformance:
    @row("A tool step waits for its result alone")
    def test_a_tool_step(self, subject):
        agent = subject.agent()
        agent.say(call=True)
        subject.settle()
        step = agent.give_result(100)
        return step.cause == "hit" and step.waited <= 100 + FRAME + subject.match_unit

    @row("Prefill ahead of a user's turn")
    def test_prefill_ahead(self, subject):
        agent = subject.agent()
        agent.say(call=True)
        agent.give_result(300)
        subject.settle()
        return agent.say(40).waited <= 40 + FRAME + subject.match_unit

    @row("Reasoning that a client drops is put back")
    def test_restoration(self, subject):
        agent = subject.agent()
        before = agent.say(call=True)
        agent.messages[-1] = {name: agent.messages[-1][name] for name in ("role", "tool_calls")}
        return agent.give_result(10).prompt_tokens > before.prompt_tokens + REASONING_TOKENS

    @row("Template probe, `/admin/render`")
    def test_rendering(self, subject):
        agent = subject.agent()
        agent.messages.append({"role": "user", "content": "Hello"})
        response = subject.post("/admin/render", agent.request())
        return response.ok and (response.json().get("prompt") or "").endswith("<|im_start|>assistant\n<think>\n")

    @row("`count_tokens`")
    def test_count_tokens(self, subject):
        chat = {"model": "scripted", "messages": [{"role": "user", "content": "7 é 猫 " * 50}]}
        counted = subject.post("/v1/messages/count_tokens", chat).json()["input_tokens"]
        used = subject.post("/v1/chat/completions", chat | {"max_tokens": 1}).json()["usage"]["prompt_tokens"]
        return "counted" if counted == used else "estimated"

    @row("Disaggregated prefill")
    def test_disaggregation(self, subject):
        return subject.agent(1500).say().prefill_worker is not None

    @row("A `cache_salt` has a cache of its own")
    def test_salts(self, subject):
        agent = asked_once(subject, extra_body={"cache_salt": "a"})
        assert cached_tokens(agent, extra_body={"cache_salt": "a"}) > 500
        return cached_tokens(agent, extra_body={"cache_salt": "b"}) == 0

    @row("`x-cairn-cold` bypasses its cache")
    def test_cold(self, subject):
        return cached_tokens(asked_once(subject), extra_headers={"x-cairn-cold": "1"}) == 0

    @row("[Conversations kept within its cache](scheduling.md)")
    def test_room(self, subject):
        agent = subject.agent()
        agent.messages.append({"role": "user", "content": words(40)})
        with sdk(agent.url).chat.completions.create(**agent.request(max_tokens=4000, stream=True)) as stream:
            next(stream)
            return bool(subject.router.redis().keys("*:holds:*"))

    @row("`allowed_tools` of any set")
    def test_allowed_tools(self, subject):
        agent, tools = subject.agent(), list(map(tool, ("read", "write", "list")))
        agent.messages.append({"role": "user", "content": words(10)})
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:2]}}
        response = subject.post("/v1/chat/completions", agent.request(tools=tools, tool_choice=choice, max_tokens=1))
        assert response.ok or "Leave the others out of `tools`" in response.text
        return response.ok

    def test_several_choices(self, subject):
        agent = subject.agent()
        agent.messages.append({"role": "user", "content": words(10)})
        reply = sdk(agent.url).chat.completions.create(**agent.request(call=True, n=2))
        assert [(one.index, one.finish_reason) for one in reply.choices] == [(0, "tool_calls"), (1, "tool_calls")]

    def test_a_prompt_that_is_too_long_is_named_so(self, subject):
        with pytest.raises(openai.BadRequestError) as refusal:
            subject.agent(70_000).say()
        assert refusal.value.code == "context_length_exceeded"
