"""The reasoning policy: what a deployment asks for, and what its template makes of that."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

import msgspec

from cairn_prompt import Json
from cairn_prompt.probe import EFFORT, NO_EFFORT, Behaviour, Keeps, Mode, Template
from cairn_prompt.reframing import Frame

_LOOP_ONLY = Keeps(current_loop=True)
_ALL = Keeps(True, True, True)


@dataclass(frozen=True)
class Rules:
    history: Literal["auto", "strip", "preserve"] = "auto"
    restore: bool = True
    max_history_tokens: int | None = None
    template_kwargs: Json = field(default_factory=dict)


class Policy(msgspec.Struct, frozen=True):
    rules: Rules
    template: Template | None
    """None where the engine has no renderer to probe."""

    def behaviour(self, *, tools: bool) -> Behaviour | None:
        if self.template is None:
            return None
        if mode := self._imposed_mode(tools=tools):
            return mode.behaviour
        return self.template.with_tools if tools else self.template.without_tools

    def with_thinking_switch(self, chat: Json) -> Json:
        """The request, with its wish for thinking or for none spelled as the template's own switch."""
        given, effort = chat.get("chat_template_kwargs") or {}, _effort(chat)
        thinks = given.get("enable_thinking", _asks_for_thinking(chat))
        if not (self.template and self.template.thinking_switch and isinstance(thinks, bool)):
            return chat
        name, off, on = self.template.thinking_switch
        present = (effort if name == EFFORT else None) or self.rules.template_kwargs.get(name, off)
        if name in given or (thinks and present not in (off, NO_EFFORT)):
            return chat
        # Engines let the request's own field override the variable of that name, unless it is an object.
        rest = {key: value for key, value in chat.items() if key != name or isinstance(value, dict)}
        return rest | {"chat_template_kwargs": given | {name: on if thinks else off}}

    def under(self, chat: Json) -> "Policy":
        """The policy for one request, which may turn thinking on or off, and so change what the template keeps."""
        template = self.template
        if not (template and (template.with_tools.modes or template.without_tools.modes or template.without_calls)):
            return self
        settings = ({EFFORT: chat[EFFORT]} if chat.get(EFFORT) else {}) | (chat.get("chat_template_kwargs") or {})
        has_calls = any(message.get("tool_calls") for message in chat.get("messages", ()))
        plain = None if has_calls else template.without_calls
        with_tools, without = template.with_tools.under(settings), (plain or template.without_tools).under(settings)
        return Policy(self.rules, replace(template, with_tools=with_tools, without_tools=without))

    def settings(self, given: Json, *, tools: bool, has_calls: bool = False) -> Json:
        """A request's `chat_template_kwargs`. Every switch is set, because engines override vendors' defaults."""
        behaviour = self.behaviour(tools=tools)
        settings = self.rules.template_kwargs | given
        if behaviour is None:
            return settings
        if mode := self._imposed_mode(tools=tools):
            settings[mode.name] = mode.value
        preserving = self._preserves(behaviour, given)
        # Where the template would cut the current loop too, it is told to keep all, and the router does the dropping.
        # A plain chat is spared that, as the switch can also change how a reply without reasoning is framed.
        keep = preserving or (behaviour.holds_loop and (tools or has_calls))
        return settings | {switch.name: switch.preserve == keep for switch in behaviour.switches}

    def frames(self, settings: Json, *, tools: bool) -> tuple[Frame, ...]:
        """The frames to swap in stripped replies, if these settings have the template render earlier reasoning."""
        behaviour = self.behaviour(tools=tools)
        if not (self.template and self.template.frames and behaviour):
            return ()
        switched = [switch.keeps for switch in behaviour.switches if settings[switch.name] == switch.preserve]
        kept = switched if behaviour.switches else [behaviour.keeps]
        return self.template.frames if any(keeps.earlier == 2 for keeps in kept) else ()

    def keeps(self, given: Json, *, tools: bool) -> Keeps:
        """Whose reasoning can reach the model. A template that is not known may keep it all."""
        behaviour = self.behaviour(tools=tools)
        if behaviour is None:
            return _LOOP_ONLY if self.rules.history == "strip" else _ALL
        choices = [behaviour.keeps, *(switch.keeps for switch in behaviour.switches)]
        if self.rules.history == "strip":
            earlier = Keeps()
        elif self._preserves(behaviour, given):
            earlier = max(choices, key=lambda keeps: keeps.earlier)
        else:
            earlier = Keeps() if _preserves_by_default(behaviour) else behaviour.keeps
        return replace(earlier, current_loop=any(keeps.current_loop for keeps in choices))

    def promises(self, chat: Json) -> dict[str, bool]:
        """`keeps` for one request, without what depends on a template that is not known, or on the cap."""
        chat = self.with_thinking_switch(chat)
        keeps = asdict(self.under(chat).keeps(chat.get("chat_template_kwargs") or {}, tools=bool(chat.get("tools"))))
        capped = self.rules.max_history_tokens is not None
        return {
            place: kept
            for place, kept in keeps.items()
            if not kept or (self.template and (place == "current_loop" or not capped))
        }

    @property
    def refusal(self) -> str | None:
        """Why the rules cannot be met."""
        thinking = self.under({"chat_template_kwargs": self._thinking_on})
        if self.rules.history != "preserve" or any(thinking.keeps({}, tools=tools).earlier for tools in (True, False)):
            return None
        behaviour = self.behaviour(tools=True)
        reads = behaviour and behaviour.reasoning_fields
        cause = "drops earlier reasoning, and has no switch to keep it" if reads else "renders no reasoning at all"
        return (
            f"reasoning.history is preserve, but the chat template {cause}. "
            "Choose auto or strip, or set model.chatTemplate."
        )

    @property
    def summary(self) -> str:
        if self.template is None and self.rules.history != "strip":
            return "The engine's template cannot be probed, so which earlier reasoning it keeps is not known."
        if not (setting := self._thinking_on):
            return self.under({})._seen
        [(name, value)] = setting.items()
        seen = self.under({"chat_template_kwargs": setting})._seen
        return f"The template shows reasoning only while thinking is on ({name}: {json.dumps(value)}). {seen}"

    @property
    def _thinking_on(self) -> Json:
        """The setting without which the template shows no reasoning, if there is one."""
        mode = self.template.with_tools.thinking_on if self.template else None
        return {mode.name: mode.value} if mode else {}

    @property
    def _seen(self) -> str:
        with_tools, without = (_in_words(self.keeps({}, tools=tools)) for tools in (True, False))
        if with_tools == without:
            return f"The model sees {with_tools}."
        return f"With tools declared, the model sees {with_tools}. Without, it sees {without}."

    def _imposed_mode(self, *, tools: bool) -> Mode | None:
        if self.template is None or self.rules.history != "preserve":
            return None
        return (self.template.with_tools if tools else self.template.without_tools).preserving_mode

    def _preserves(self, behaviour: Behaviour, given: Json) -> bool:
        if not behaviour.switches:
            return True
        if self.rules.history != "auto":
            return self.rules.history == "preserve"
        chosen = (bool(given[switch.name]) == switch.preserve for switch in behaviour.switches if switch.name in given)
        return next(chosen, _preserves_by_default(behaviour))


def _effort(chat: Json) -> object:
    match chat:
        case {"thinking": {"effort": str(effort)}} | {"reasoning": {"effort": str(effort)}}:
            return effort
    return chat.get(EFFORT)


def _asks_for_thinking(chat: Json) -> bool | None:
    """SGLang also reads these two objects, so the policy must know of them."""
    match chat, _effort(chat):
        case {"thinking": {"type": str(kind)}}, _:
            return kind != "disabled"
        case _, effort if effort:
            return effort != NO_EFFORT
        case {"reasoning": {"enabled": bool(enabled)}}, _:
            return enabled
    return None


def _preserves_by_default(behaviour: Behaviour) -> bool:
    return all(switch.keeps.earlier <= behaviour.keeps.earlier for switch in behaviour.switches)


def _in_words(keeps: Keeps) -> str:
    if keeps.earlier == 2:
        return "all earlier reasoning"
    if keeps.earlier:
        kept, dropped = ("tool calls", "answers") if keeps.earlier_calls else ("answers", "tool calls")
        loop = "of the current tool loop and " if keeps.current_loop else ""
        return f"the reasoning {loop}of earlier {kept}, but not of earlier {dropped}"
    return "the reasoning of the current tool loop, and none from before it" if keeps.current_loop else "no reasoning"
