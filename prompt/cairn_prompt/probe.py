"""The template probe: what a chat template does with reasoning, learned by rendering conversations."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from cairn_prompt import Json
from cairn_prompt.canonical import digest
from cairn_prompt.probe_chats import (
    ANSWER,
    ARGUMENT,
    PLACES,
    QUESTION,
    ROLES_WITH_PARTS,
    SYSTEM,
    TOOL,
    TOOL_DESCRIPTION,
    ChatShape,
    lacks_reasoning,
    thought,
    thoughts_as_text,
)
from cairn_prompt.reasoning import BLANK, FIELDS, PART
from cairn_prompt.reframing import MARK, Frame, with_marks

RenderText = Callable[[Json], Awaitable[str]]
"""Renders a chat request, or raises `Refused`."""

PROBE_VERSION = 4
"""Raised when the probe learns more, so that what an earlier release found is not taken for all there is."""

EFFORT = "reasoning_effort"
"""A field of the request itself, from which engines set a template's variables."""
NO_EFFORT, SOME_EFFORT = "none", "high"

ThinkingSwitch = tuple[str, bool | int | str, bool | int | str]
"""A variable, with its values for thinking off and on."""
_THINKING_SWITCHES: tuple[ThinkingSwitch, ...] = (
    ("thinking_mode", "disabled", "enabled"),
    ("thinking_mode", "chat", "thinking"),
    ("thinking_budget", 0, -1),
    *((name, False, True) for name in ("thinking", "reasoning", "enable_thinking")),
    *((EFFORT, off, SOME_EFFORT) for off in ("no_think", "minimal")),
)


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Keeps:
    """Whose reasoning reaches the model. The first two are from before the newest user message."""

    earlier_calls: bool = False
    earlier_answers: bool = False
    current_loop: bool = False
    """True only if every step of the loop keeps its reasoning."""

    @property
    def earlier(self) -> int:
        return self.earlier_calls + self.earlier_answers


@dataclass(frozen=True)
class Switch:
    name: str
    preserve: bool
    """The value that keeps more of the earlier reasoning."""
    keeps: Keeps
    """What is kept with that value."""
    holds_loop: bool = False
    """With the other value, reasoning of the current tool loop is lost too."""


@dataclass(frozen=True)
class Mode:
    """A setting that is the client's to choose, such as whether to think, and that changes what is kept."""

    name: str
    value: bool | str
    behaviour: "Behaviour"
    preserves: bool = False
    """The mode only keeps more of the earlier reasoning, like a switch whose value is a word."""


@dataclass(frozen=True)
class Behaviour:
    reasoning_fields: tuple[str, ...]
    keeps: Keeps
    switches: tuple[Switch, ...]
    modes: tuple[Mode, ...] = ()

    @property
    def reach(self) -> int:
        """In how many of the three places the template can keep reasoning."""
        return max(keeps.earlier + keeps.current_loop for keeps in (self.keeps, *(one.keeps for one in self.switches)))

    @property
    def thinking_on(self) -> Mode | None:
        """For a template that shows reasoning only in some mode, the one that shows the most."""
        best = max(self.modes, key=lambda mode: mode.behaviour.reach, default=None)
        return best if best and best.behaviour.reach > self.reach == 0 else None

    @property
    def preserving_mode(self) -> Mode | None:
        return max((mode for mode in self.modes if mode.preserves), key=lambda mode: mode.behaviour.reach, default=None)

    def under(self, settings: Json) -> "Behaviour":
        """The behaviour under a request's settings. Where two disagree, the one that shows more reasoning wins."""
        chosen = {mode.name: self for mode in self.modes if mode.name in settings}
        chosen |= {mode.name: mode.behaviour for mode in self.modes if mode.name in chosen and _is_set(mode, settings)}
        by_effort = chosen.pop(EFFORT, self)
        return max(chosen.values(), key=lambda behaviour: behaviour.reach, default=by_effort)

    @property
    def holds_loop(self) -> bool:
        return any(switch.holds_loop for switch in self.switches)


@dataclass(frozen=True)
class Template:
    """All that the router needs to know about a chat template."""

    with_tools: Behaviour
    without_tools: Behaviour
    takes_later_system: bool
    """The template renders a system message in the middle of a conversation, and in its place."""
    splits_answers: bool = False
    """The template takes the text before a `</think>` for reasoning, unless the message has a reasoning field."""
    needs_tools: bool = False
    """The template refuses a conversation that declares no tools."""
    blank_field: tuple[str, str] | None = None
    """If the template refuses a reply with no reasoning field: the field, and the text that stands for none."""
    probe_version: int = 0
    without_calls: Behaviour | None = None
    """For a chat with neither tools nor calls, if the template treats that otherwise."""
    thinking_switch: ThinkingSwitch | None = None
    frames: tuple[Frame, ...] = ()
    """If it frames a reply that has no reasoning otherwise than one whose reasoning it drops itself."""
    tools_first: bool = False
    """The tools come before the system prompt, so a cache keeps them once for all system prompts."""


def _is_set(mode: Mode, settings: Json) -> bool:
    value: object = settings[mode.name]
    if mode.name == EFFORT:
        return (value == NO_EFFORT) == (mode.value == NO_EFFORT)
    return mode.value == (value if isinstance(value, str) else bool(value))


async def probe_template(
    render: RenderText,
    fields: Collection[str],
    variables: Collection[str],
    settings: Json,
    choices: Mapping[str, Collection[str]] | None = None,
) -> Template:
    """`fields`, `variables` and their `choices` of text values are only candidates: each is proved by rendering."""
    render = _with_settings(_once_each(render), settings)
    needs_tools, blank_field = await _needs(render)
    render = _with_needs(render, needs_tools, blank_field)

    names, choices = sorted(set(variables) - {EFFORT}), choices or {}
    trials: list[tuple[str, bool | str]] = [*product(names, (True, False))]
    trials += [(name, value) for name in names for value in sorted(choices.get(name, ()))]
    trials += [(EFFORT, NO_EFFORT), (EFFORT, SOME_EFFORT)]
    with_tools, without = [await _behaviour(render, fields, names, trials, tools=tools) for tools in (True, False)]
    plain = await _behaviour(_as_without_calls(render), fields, names, trials, tools=False)
    return Template(
        with_tools,
        without,
        takes_later_system=await _takes_later_system(render),
        splits_answers=any([await _splits_answers(render, field) for field in without.reasoning_fields[:1]]),
        needs_tools=needs_tools,
        blank_field=blank_field,
        probe_version=PROBE_VERSION,
        without_calls=None if plain == without else plain,
        thinking_switch=await _thinking_switch(render, names, choices),
        frames=await _frames(render, with_tools),
        tools_first=await _has_tools_first(render),
    )


def _once_each(render: RenderText) -> RenderText:
    """The probe's questions overlap, and an engine can take a tenth of a second to answer one."""
    answers: dict[str, str | Refused] = {}

    async def remembered(chat: Json) -> str:
        if (key := digest(repr(chat).encode())) not in answers:
            try:
                answers[key] = await render(chat)
            except Refused as refusal:
                answers[key] = Refused(str(refusal))  # Its traceback would keep the request and the response.
        if isinstance(answer := answers[key], Refused):
            raise Refused(str(answer))
        return answer

    return remembered


def _with_settings(render: RenderText, settings: Json) -> RenderText:
    return lambda chat: render(chat | {"chat_template_kwargs": settings | chat.get("chat_template_kwargs", {})})


def _with_value(render: RenderText, name: str, value: bool | str) -> RenderText:
    return (lambda chat: render(chat | {EFFORT: value})) if name == EFFORT else _with_settings(render, {name: value})


def _with_needs(render: RenderText, tools: bool, blank_field: tuple[str, str] | None) -> RenderText:
    blank = dict([blank_field]) if blank_field else {}

    def completed(chat: Json) -> Json:
        messages = [blank | message if lacks_reasoning(message) else message for message in chat["messages"]]
        return chat | {"messages": messages} | ({"tools": [TOOL]} if tools else {})

    return lambda chat: render(completed(chat))


def _as_without_calls(render: RenderText) -> RenderText:
    """Earlier reasoning counts as shown if it is in the same chat without its calls, which has no loop to judge by."""
    answer = thought("earlier_answers")

    async def corrected(chat: Json) -> str:
        prompt = await render(chat)
        messages = [one for one in chat["messages"] if one["role"] != "tool" and "tool_calls" not in one]
        messages += [messages[0] | {"role": "assistant"}, messages[0]]  # Some templates keep just the newest reply's.
        with suppress(Refused):
            if answer in str(messages) and answer in await render(chat | {"messages": messages}):
                return prompt + answer
            if answer in prompt:
                return prompt.replace(thought("earlier"), "")
        return prompt

    return corrected


async def _thinking_switch(
    render: RenderText, names: Collection[str], choices: Mapping[str, Collection[str]]
) -> ThinkingSwitch | None:
    """The first that changes a first turn. A word must be one that the template knows, as some print any."""
    chat = (await _fullest_shape(render, tools=False)).request(None)
    first_turn = chat | {"messages": chat["messages"][:1]}
    for name, off, on in _THINKING_SWITCHES:
        if off in choices.get(name, ()) if isinstance(off, str) else name in names:
            with suppress(Refused):
                if len({await _with_settings(render, {name: value})(first_turn) for value in (off, on)}) == 2:
                    return name, off, on
    return None


async def _frames(render: RenderText, with_tools: Behaviour) -> tuple[Frame, ...]:
    """For a template that keeps earlier reasoning with tools, and shows how it would drop that when it has none."""
    if mode := with_tools.thinking_on:
        render, with_tools = _with_value(render, mode.name, mode.value), mode.behaviour
    if with_tools.keeps.earlier < 2:
        return ()
    field, chat = with_tools.reasoning_fields[0], (await _fullest_shape(render, tools=True)).earlier_turn()
    replies = [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
    full = with_marks(chat, field, replies)
    try:
        prompts = [await render(one) for one in (chat, full, {"messages": full["messages"]})]
    except Refused:
        return ()
    stripped, marked, dropped = [prompt.partition(QUESTION)[2].rpartition(QUESTION)[0] for prompt in prompts]
    if stripped == dropped or MARK in dropped:
        return ()
    frames = []
    # The first answer follows a user's message, and the second a reply. The rest of the turn is the proof.
    for frame in map(Frame, marked.split(ANSWER)[:2], dropped.split(ANSWER)):
        if MARK in frame.marked and len(frame.dropped) < len(frame.marked) and frame.marked in marked:
            frames.append(frame)
            marked = marked.replace(frame.marked, frame.dropped)
    return tuple(frames) if marked == dropped else ()


async def _needs(render: RenderText) -> tuple[bool, tuple[str, str] | None]:
    """The least with which a plain chat is rendered: tools declared, and a reasoning field in every reply."""
    for blank_field, tools, parts in product([None, *product(FIELDS, ["", BLANK])], [False, True], ROLES_WITH_PARTS):
        with suppress(Refused):
            await _with_needs(render, tools, blank_field)(ChatShape(False, False, False, parts).request(None))
            return tools, blank_field
    return False, None


async def _behaviour(
    render: RenderText, fields: Collection[str], names: list[str], trials: list[tuple[str, bool | str]], *, tools: bool
) -> Behaviour:
    shape = await _fullest_shape(render, tools)
    renders = [render, *(_with_value(render, *trial) for trial in trials)]
    found = await _fields_read(renders, shape, fields) or await _fields_read(renders, shape, [PART])
    if not found:
        return Behaviour((), Keeps(), ())

    chat = shape.request(found[0])
    default = Behaviour(tuple(found), _keeps(await _shown(render, chat) or set()), ())
    switches, modes = await _switches(render, shape, chat, names), []
    preserving = chat | {"chat_template_kwargs": {switch.name: switch.preserve for switch in switches}}
    most_shown = await _shown(render, preserving)
    for name, value in trials:
        changed = _with_value(render, name, value)
        if name in preserving["chat_template_kwargs"] or (shown := await _shown(changed, chat)) is None:
            continue
        keeps = _keeps(shown)
        if keeps != default.keeps or (switches and await _shown(changed, preserving) != most_shown):
            own = await _switches(changed, shape, chat, [other for other in names if other != name])
            keeps_more = not switches and name != EFFORT and keeps.earlier > default.keeps.earlier
            preserves = keeps_more and await _only_about_history(changed, render, shape.request(None))
            modes.append(Mode(name, value, replace(default, keeps=keeps, switches=own), preserves))
    return replace(default, switches=switches, modes=tuple(modes))


async def _fields_read(renders: Iterable[RenderText], shape: ChatShape, fields: Collection[str]) -> list[str]:
    """The fields that the template reads, under the first of the renders that shows any reasoning."""
    for render in renders:
        if found := [field for field in fields if await _shown(render, shape.request(field))]:
            is_read = found != [PART] or await _frames_parts(render, shape.request(PART), shape.request(None))
            return found if is_read else []
    return []


async def _frames_parts(render: RenderText, chat: Json, without_reasoning: Json) -> bool:
    """Some templates print any list of parts, keys and all. vLLM hands on a part of reasoning as one of text."""
    prompt = await render(chat)
    if prompt.count("type") > (await render(without_reasoning)).count("type"):
        return False
    with suppress(Refused):
        return prompt != await render(thoughts_as_text(chat))
    return True


async def _shown(render: RenderText, chat: Json) -> set[str] | None:
    """The places whose reasoning is in the prompt. None if the template refuses."""
    try:
        prompt = await render(chat)
    except Refused:
        return None
    return {place for place in PLACES if thought(place) in prompt}


async def _switches(render: RenderText, shape: ChatShape, chat: Json, names: Iterable[str]) -> tuple[Switch, ...]:
    found = []
    for name in names:
        on, off = (_with_value(render, name, value) for value in (True, False))
        switch = _switch(name, await _shown(on, chat), await _shown(off, chat))
        if switch and await _only_about_history(on, off, shape.request(None)):
            found.append(switch)
    return tuple(found)


def _keeps(shown: set[str]) -> Keeps:
    return Keeps("earlier_calls" in shown, "earlier_answers" in shown, {"first_step", "last_step"} <= shown)


def _switch(name: str, on: set[str] | None, off: set[str] | None) -> Switch | None:
    if on is None or off is None or _keeps(on).earlier == _keeps(off).earlier:
        return None
    less, more = sorted((_keeps(on), _keeps(off)), key=lambda keeps: keeps.earlier)
    return Switch(name, more == _keeps(on), more, holds_loop=more.current_loop and not less.current_loop)


async def _only_about_history(on: RenderText, off: RenderText, chat: Json) -> bool:
    """Other variables hide earlier reasoning too, but they also change a first turn's prompt, or hide tool calls."""
    first_turn = chat | {"messages": chat["messages"][:1]}
    same_opening = await on(first_turn) == await off(first_turn)
    return same_opening and (await on(chat)).count(ARGUMENT) == (await off(chat)).count(ARGUMENT)


async def _splits_answers(render: RenderText, field: str) -> bool:
    async def is_whole(fields: Json) -> bool:
        question = {"role": "user", "content": QUESTION}
        answer = {"role": "assistant", "content": f"{ANSWER} </think> ends."} | fields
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


async def _has_tools_first(render: RenderText) -> bool:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    try:
        prompt = await render({"messages": messages, "tools": [TOOL]})
    except Refused:
        return False
    return 0 <= prompt.find(TOOL_DESCRIPTION) < prompt.find(SYSTEM)


async def _fullest_shape(render: RenderText, tools: bool) -> ChatShape:
    """The fullest conversation that the template takes."""
    refusal = Refused("it does not render a user's message")
    for declares, calls, as_text, parts in product([tools, False], [True, False], [False, True], ROLES_WITH_PARTS):
        shape = ChatShape(declares, calls, as_text, parts)
        try:
            if QUESTION in await render(shape.request(None)):
                return shape
        except Refused as error:
            refusal = error
    raise refusal
