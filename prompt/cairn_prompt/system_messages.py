"""System and developer messages, in a form that every template takes."""

import re
from itertools import takewhile

from cairn_prompt import Json
from cairn_prompt.canonical import content_parts, is_system

_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


def without_billing_line(messages: list[Json]) -> list[Json]:
    """Claude Code starts its system prompt with a line that is for Anthropic, and differs in every request."""

    def cleaned(message: Json) -> Json:
        match message.get("content"):
            case str(text):
                return message | {"content": _BILLING_LINE.sub("", text)}
            case [{"type": "text", "text": text} as first, *rest] if _BILLING_LINE.match(text):
                left = _BILLING_LINE.sub("", text)
                return message | {"content": [first | {"text": left}, *rest] if left else rest or ""}
        return message

    leading = [cleaned(message) for message in takewhile(is_system, messages)]
    return leading + messages[len(leading) :]


def with_system_text_placed(messages: list[Json], *, takes_later: bool) -> list[Json]:
    """Leading messages merge, as many templates refuse or drop a second. Later ones stay where they are."""
    leading = list(takewhile(is_system, messages))
    placed = [_joined(leading[0], leading) | {"role": "system"}] if leading else []
    opens_user_turn = False
    for message in messages[len(leading) :]:
        if not is_system(message):
            if opens_user_turn and message["role"] == "user":
                message = _joined(message, [placed.pop(), message])
            placed.append(message)
            opens_user_turn = False
        elif takes_later:
            placed.append(message | {"role": "system"})
        elif placed[-1]["role"] in ("user", "tool"):
            # A user message of its own would end a tool loop, and the template would drop the loop's reasoning.
            placed[-1] = _joined(placed[-1], [placed[-1], message])
        else:
            placed.append(message | {"role": "user"})
            opens_user_turn = True
    return placed


def _joined(into: Json, messages: list[Json]) -> Json:
    if len(messages) == 1:
        return into
    parts = [part for message in messages for part in content_parts(message)]
    is_text = all(part["type"] == "text" for part in parts)
    return into | {"content": "\n\n".join(part["text"] for part in parts) if is_text else parts}
