"""The template probe: what a chat template does with reasoning, learned by rendering conversations.

Each reply's reasoning is a word that occurs nowhere else, so the rendered prompt shows which were kept.
"""

import json
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain, product

from cairn_prompt import Json
from cairn_prompt.reasoning import BLANK

RenderText = Callable[[Json], Awaitable[str]]
"""Renders a chat request, or raises `Refused`."""

_QUESTION, _ARGUMENT = "probe-question", "probe-argument"
_PLACES = ("earlier_calls", "earlier_answers", "first_step", "last_step")
_TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "Read a file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "description": "The file."}},
            "required": ["path"],
        },
    },
}


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Keeps:
    """Whose reasoning reaches the model. The first two are from before the newest user message."""

    earlier_calls: bool = False
    earlier_answers: bool = False
    current_loop: bool = False
    """Of all its steps."""

    @property
    def earlier(self) -> int:
        return self.earlier_calls + self.earlier_answers


@dataclass(frozen=True)
class Switch:
    name: str
    preserve: bool
    """The value that keeps more of the earlier reasoning."""
    keeps: Keeps
    """With that value."""
    holds_loop: bool = False
    """With the other value, reasoning of the current tool loop is lost too."""


@dataclass(frozen=True)
class Behaviour:
    reasoning_fields: tuple[str, ...]
    keeps: Keeps
    switches: tuple[Switch, ...]

    @property
    def holds_loop(self) -> bool:
        return any(switch.holds_loop for switch in self.switches)


@dataclass(frozen=True)
class Template:
    """All that the router needs to know of one."""

    with_tools: Behaviour
    without_tools: Behaviour
    takes_later_system: bool
    """It renders a system message in the middle of a conversation, and in its place."""
    splits_answers: bool = False
    """It takes the text before a `</think>` for reasoning, unless the message has a reasoning field."""


@dataclass(frozen=True)
class _Dialect:
    """One of the ways to spell a conversation. Templates differ in which they take."""

    declares_tools: bool
    has_calls: bool
    arguments_as_text: bool
    content_as_parts: bool

    def request(self, field: str | None, settings: Json) -> Json:
        def message(role: str, text: str, **more: object) -> Json:
            return {
                "role": role,
                "content": [{"type": "text", "text": text}] if self.content_as_parts else text,
                **more,
            }

        def thinking(place: str) -> Json:
            return {field: _thought(place)} if field else {}

        def loop(place: str, call_id: str) -> list[Json]:
            arguments = json.dumps({"path": _ARGUMENT}) if self.arguments_as_text else {"path": _ARGUMENT}
            call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": arguments}}
            calling = message("assistant", "", tool_calls=[call], **thinking(place))
            return [calling, message("tool", "Text.", tool_call_id=call_id, name="read")] if self.has_calls else []

        messages = [
            message("user", "Hello."),
            *loop("earlier_calls", "call00001"),
            message("assistant", "Hello.", **thinking("earlier_answers")),
            message("user", _QUESTION),
            *loop("first_step", "call00002"),
            *loop("last_step", "call00003"),
        ]
        return {"messages": messages, "chat_template_kwargs": settings} | (
            {"tools": [_TOOL]} if self.declares_tools else {}
        )


async def probe_template(
    render: RenderText, fields: Collection[str], variables: Collection[str], settings: Json
) -> Template:
    """`fields` and `variables` are only candidates for reasoning fields and switches: each is proved by rendering."""

    async def as_set(chat: Json) -> str:
        return await render(chat | {"chat_template_kwargs": settings | chat.get("chat_template_kwargs", {})})

    with_tools, without = [await _behaviour(as_set, fields, variables, tools=tools) for tools in (True, False)]
    splits_answers = any([await _splits_answers(as_set, field) for field in without.reasoning_fields[:1]])
    return Template(with_tools, without, await _takes_later_system(as_set), splits_answers)


async def _behaviour(render: RenderText, fields: Iterable[str], variables: Iterable[str], *, tools: bool) -> Behaviour:
    dialect = await _dialect(render, tools)

    async def shown(field: str, settings: Json) -> set[str] | None:
        try:
            prompt = await render(dialect.request(field, settings))
        except Refused:
            return None
        return {place for place in _PLACES if _thought(place) in prompt}

    found: list[Behaviour] = []
    names = sorted(variables)
    for field in fields:
        default = await shown(field, {}) or set()
        trials = {name: (await shown(field, {name: True}), await shown(field, {name: False})) for name in names}
        if default or any(chain(*trials.values())):
            changes = [_switch(name, on, off) for name, (on, off) in trials.items()]
            switches = [one for one in changes if one and await _only_about_history(render, dialect, one.name)]
            found.append(Behaviour((field,), _keeps(default), tuple(switches)))
    if not found:
        return Behaviour((), Keeps(), ())
    return replace(found[0], reasoning_fields=tuple(behaviour.reasoning_fields[0] for behaviour in found))


def _keeps(shown: set[str]) -> Keeps:
    return Keeps("earlier_calls" in shown, "earlier_answers" in shown, {"first_step", "last_step"} <= shown)


def _switch(name: str, on: set[str] | None, off: set[str] | None) -> Switch | None:
    if on is None or off is None or _keeps(on).earlier == _keeps(off).earlier:
        return None
    less, more = sorted((_keeps(on), _keeps(off)), key=lambda keeps: keeps.earlier)
    return Switch(name, more == _keeps(on), more, holds_loop=more.current_loop and not less.current_loop)


async def _only_about_history(render: RenderText, dialect: _Dialect, name: str) -> bool:
    """Other variables hide earlier reasoning too, but they also change a first turn's prompt, or hide tool calls."""
    on, off = (dialect.request(None, {name: value}) for value in (True, False))
    first_turn = {"messages": on["messages"][:1]}
    same_opening = await render(on | first_turn) == await render(off | first_turn)
    return same_opening and (await render(on)).count(_ARGUMENT) == (await render(off)).count(_ARGUMENT)


async def _splits_answers(render: RenderText, field: str) -> bool:
    async def is_whole(fields: Json) -> bool:
        question = {"role": "user", "content": _QUESTION}
        answer = {"role": "assistant", "content": "probe-answer </think> ends."} | fields
        return answer["content"] in await render({"messages": [question, answer, question]})

    try:
        return not await is_whole({}) and await is_whole({field: BLANK})
    except Refused:
        return False


async def _takes_later_system(render: RenderText) -> bool:
    roles = ("system", "user", "assistant", "system", "user")
    messages = [{"role": role, "content": f"probe-message-{index}"} for index, role in enumerate(roles)]
    try:
        prompt = await render({"messages": messages})
    except Refused:
        return False
    return 0 <= prompt.find(messages[2]["content"]) < prompt.find(messages[3]["content"])


async def _dialect(render: RenderText, tools: bool) -> _Dialect:
    """The fullest conversation that the template takes."""
    refusal = Refused("it does not render a user's message")
    for declares, calls, as_text, as_parts in product([tools, False], [True, False], [False, True], [False, True]):
        dialect = _Dialect(declares, calls, as_text, as_parts)
        try:
            if _QUESTION in await render(dialect.request(None, {})):
                return dialect
        except Refused as error:
            refusal = error
    raise refusal


def _thought(place: str) -> str:
    return f"probe-thought-{place}"
