"""Cut streams, through the official SDKs. Each engine's tier subclasses `Continuation`, and gives it a `subject`."""

import json
import os
import random
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import anthropic
import openai
import pytest
import requests
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.rigs.agent import sdk, words
from tests.rigs.cutter import Cutter, cutter
from tests.rigs.script import ANSWER_TOKENS, REASONING_TOKENS
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import Service, eventually

MARKER = b"Leave a note."
SCHEMAS = {
    "jot": {"type": "object", "properties": {"note": {"type": "string"}, "mode": {"type": "integer"}}},
    "find": {"type": "object", "properties": {"glob": {"type": "string"}}},
}
SCHEMAS = {name: schema | {"required": list(schema["properties"])} for name, schema in SCHEMAS.items()}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in SCHEMAS.items()]


# Making a client takes longer than a reply does.
_openai = cache(sdk)


@cache
def _anthropic(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)


def only(branch=None):
    """With every branch banned, the model makes two calls."""
    return {"logit_bias": {str(token): -100 for name, token in scripted_model().script.items() if name != branch}}


def ask_chat(url, question, branch=None, **fields):
    messages = [{"role": "user", "content": question}]
    fields = {"tools": TOOLS, "temperature": 0, "stream_options": {"include_usage": True}} | only(branch) | fields
    ids, state = set(), ChatCompletionStreamState()
    for chunk in _openai(url).chat.completions.create(model="scripted", messages=messages, stream=True, **fields):
        ids.add(chunk.id)
        state.handle_chunk(chunk)
    reply = state.current_completion_snapshot
    message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or ()
    assert len(ids) == 1
    assert len({call.id for call in calls}) == len(calls)
    return {
        "role": message.role,
        "reasoning": getattr(message, "reasoning_content", None) or message.reasoning,
        "content": (message.content or "").strip(),
        "calls": [(call.type, call.function.name, json.loads(call.function.arguments)) for call in calls],
        "end": reply.choices[0].finish_reason,
        "tokens": (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens),
    }


def ask_responses(url, question):
    tools = [{"type": "function", "name": name, "parameters": one, "strict": False} for name, one in SCHEMAS.items()]
    with _openai(url).responses.stream(
        model="scripted", input=question, tools=tools, temperature=0, extra_body=only()
    ) as events:
        reply = events.get_final_response()
    thought, *calls = reply.output
    calls = [(call.name, json.loads(call.arguments)) for call in calls]
    return {
        "reasoning": thought.content[0].text,
        "calls": calls,
        "tokens": (reply.usage.input_tokens, reply.usage.output_tokens),
    }


def ask_messages(url, question):
    request = {"model": "scripted", "messages": [{"role": "user", "content": question}], "max_tokens": 4000}
    request |= {"tools": [{"name": name, "input_schema": one} for name, one in SCHEMAS.items()]}
    request |= {"thinking": {"type": "adaptive"}, "extra_body": only() | {"temperature": 0}}
    with _anthropic(url).messages.stream(**request) as events:
        reply = events.get_final_message()
    (thought, *calls), usage = reply.content, reply.usage
    tokens = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
    return {"reasoning": thought.thinking, "calls": [(call.name, call.input) for call in calls], "tokens": tokens}


DIALECTS = (ask_chat, ask_responses, ask_messages)


@dataclass
class Subject:
    """The scripted model on two workers or more, each behind the cutter."""

    router: Service
    cutter: Cutter

    def uncut(self, ask, question, **fields):
        """With the number of events that the engine sent for it."""
        return ask(self.router.url, question, **fields), self.cutter.events

    def cut(self, ask, question, *events, **fields):
        eventually(lambda: all(worker["ready"] for worker in self.router.workers()))
        self.cutter.cuts[:] = events
        reply = ask(self.router.url, question, **fields)
        assert not self.cutter.cuts
        return reply

    def newest_record(self):
        headers = {"x-api-key": self.router.admin_key}
        return max(
            requests.get(f"{self.router.url}/admin/requests", headers=headers).json(), key=lambda one: one["time"]
        )


def question():
    return f"{MARKER.decode()} {words(60)}"


def points(events, count, seed):
    """Mostly among the calls, where few of the events are, and up to the last before `[DONE]`."""
    chance = random.Random(seed)
    late = range(REASONING_TOKENS - 2, events - 1)
    late = chance.sample(late, min(len(late), count * 3 // 4))
    return chance.sample(range(1, REASONING_TOKENS - 2), count - len(late)) + late


def assert_outlives_kills(start_victim, route, kills):
    """Each victim is a new server beside a sound one, and each of `kills` is a way to end it.

    A start takes half a minute, so CAIRN_TEST_KILLS says how many there are. By default it is one in each way.
    """
    count = int(os.environ.get("CAIRN_TEST_KILLS", len(kills)))
    for number, kill in zip(range(count), cycle(kills), strict=False):
        ask = DIALECTS[number % len(DIALECTS)]
        with start_victim() as [victim], cutter([victim.url], MARKER) as proxy, route(proxy.urls[0]) as router:
            while not proxy.events:  # Until one has gone to the victim.
                ask(router.url, question())
            point = points(proxy.events, 20, seed=1)[number % 20]
            # Unless the proxy closes it, a stream that is nearly over may end before the server does.
            proxy.on_cut, proxy.closes = lambda _, kill=kill, victim=victim: kill(victim), point > proxy.events - 60
            proxy.cuts[:] = [point]
            while proxy.cuts:
                reply = ask(router.url, asked := question())
            assert Subject(router, proxy).newest_record()["continued_from"], f"after {point} events"
            assert reply == ask(router.url, asked), f"{ask.__name__}, after {point} events"
            print(f"{ask.__name__} was the same, with {kill.__name__} after {point} events", flush=True)


class Continuation:
    def test_a_reply_with_reasoning_and_two_calls_is_the_same_wherever_it_is_cut(self, subject):
        asked = question()
        whole = {ask: subject.uncut(ask, asked) for ask in DIALECTS}
        expected, events = whole[ask_chat]
        assert [name for _, name, _ in expected["calls"]] == ["jot", "find"]
        assert "🦀" in expected["calls"][0][2]["note"]
        for number, point in enumerate(points(events, 21, seed=0)):
            ask = DIALECTS[number % len(DIALECTS)]
            assert subject.cut(ask, asked, point) == whole[ask][0], f"{ask.__name__}, after {point} events"

    def test_an_answer_goes_on_and_the_record_shows_the_move(self, subject):
        asked = question()
        expected, events = subject.uncut(ask_chat, asked, branch="answer")
        assert subject.cut(ask_chat, asked, events - ANSWER_TOKENS // 2, branch="answer") == expected
        record = subject.newest_record()
        [first] = record["continued_from"]
        assert (record["status"], record["completion_tokens"]) == (200, expected["tokens"][1])
        assert first != record["worker"]

    def test_max_tokens_counts_across_both_workers(self, subject):
        asked = question()
        expected, events = subject.uncut(ask_chat, asked, max_tokens=40)
        assert (expected["end"], expected["tokens"][1]) == ("length", 40)
        for point in (15, events - 3, events - 2):
            assert subject.cut(ask_chat, asked, point, max_tokens=40) == expected

    def test_a_reply_with_several_choices_ends_with_an_error_that_says_why(self, subject):
        def ask(url, asked):
            request = {"model": "scripted", "messages": [{"role": "user", "content": asked}], "temperature": 0.5}
            return list(sdk(url).chat.completions.create(**request, n=2, stream=True))

        with pytest.raises(openai.APIError, match="cannot be continued, because it has several choices"):
            subject.cut(ask, question(), 30)
