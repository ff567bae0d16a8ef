"""From a reply that was cut, back to the text that the model had written for it.

Engines stream parsed replies, without the template's markers. So the reply is finished in two ways that differ right at
the cut, the template renders both, and what they share is the text up to the cut.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from cairn_prompt import Json
from cairn_prompt.arguments import NO_ARGUMENTS, parsed_arguments
from cairn_prompt.reasoning import with_reasoning
from cairn_prompt.stable_prefix import common_prefix_length, followed

_RESULT = "cairn-result"
# An escape counts once it is whole, and the first half of a surrogate pair once the second is there.
_STRING_BODY = r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+'
_PIECE = re.compile(rf'"{_STRING_BODY}(?P<closed>")?|[][{{}}]')
_PART_OF_A_LITERAL = re.compile(r"(?:[a-z]+|[-+.eE]+)\Z")
# Two endings for each place where JSON can stop. Only those of the right place make it valid.
_IN_STRING = [('A"', 'B"'), ('A":0', 'B":0')]
_OUTSIDE = [("", '"A":0'), ("", ',"A":0'), ("", ",0"), ("0", '"A"'), ('"A":0', '"B":0'), (":0", ':"A"')]
_IN_NUMBER = [("1", "2"), ("", ".5"), *_OUTSIDE]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


_ANOTHER_CALL = ToolCall("abcdefghi", "a", NO_ARGUMENTS)


@dataclass(frozen=True)
class Unfinished:
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.reasoning.strip() or self.content.strip() or self.calls)

    @property
    def trimmed(self) -> "Unfinished":
        """White space after reasoning may be the start of its closing marker, so the model writes that again."""
        return self if self.content.strip() or self.calls else Unfinished(self.reasoning.rstrip())


@dataclass(frozen=True)
class Writer:
    """One engine's template and tokeniser. `encode` adds no tokens of its own."""

    render: Callable[[Json], Awaitable[str]]
    encode: Callable[[str], Awaitable[Sequence[int]]]
    spell: Callable[[list[int]], Awaitable[str]]


async def written(reply: Unfinished, field: str, chat: Json, prompt: str, writer: Writer) -> str | None:
    """What follows the chat's `prompt`. None if the template cannot show this reply as the model was writing it."""
    if reply.is_empty:
        return ""
    if not (endings := _endings(reply.trimmed)):
        return None
    texts, in_text = [], endings[2]
    for ending in endings[:2]:
        messages = followed([*chat["messages"], _message(ending, field)], _RESULT)
        if not (text := await writer.render(chat | {"messages": messages})).startswith(prompt):
            return None
        texts.append(text[len(prompt) :])
    shared = texts[0][: common_prefix_length(*texts)]
    if not in_text:
        # Two markers can start alike, and a model has never seen that start as a token of its own.
        one, other = [list(await writer.encode(text)) for text in texts]
        whole_tokens = await writer.spell(one[: common_prefix_length(one, other)])
        shared = whole_tokens if shared.startswith(whole_tokens) else shared
    return shared if _RESULT not in shared and _shows(shared, reply) else None


def _shows(text: str, reply: Unfinished) -> bool:
    at = 0
    for call in reply.calls:
        if (at := text.find(call.name, at)) < 0:
            return False
        at += len(call.name)
    return reply.reasoning.strip() in text and reply.content.strip() in text


def _endings(reply: Unfinished) -> tuple[Unfinished, Unfinished, bool] | None:
    """With whether the cut is inside free text. Each has a call, since templates keep a tool loop's reasoning."""
    if reply.calls:
        *earlier, last = reply.calls
        if parsed_arguments(last.arguments) is not None:
            return reply, replace(reply, calls=(*reply.calls, _ANOTHER_CALL)), False
        if not (completed := completions(last.arguments)):
            return None
        one, other = (replace(reply, calls=(*earlier, replace(last, arguments=text))) for text in completed[:2])
        return one, other, completed[2]
    reply = replace(reply, calls=(_ANOTHER_CALL,))
    if reply.content.strip():
        return replace(reply, content=reply.content + "A"), replace(reply, content=reply.content + "B"), True
    return replace(reply, reasoning=reply.reasoning + "A"), replace(reply, reasoning=reply.reasoning + "B"), True


def completions(start: str) -> tuple[str, str, bool] | None:
    """Two JSON objects that part ways where `start` ends, and whether that is inside a value."""
    start, closers, in_string = start.lstrip() or "{", [], False
    for piece in _PIECE.finditer(start):
        if piece[0] in "{[":
            closers.append("}" if piece[0] == "{" else "]")
        elif piece[0] in "}]":
            del closers[-1:]
        elif not piece["closed"]:
            start, in_string = start[: piece.end()], True
            break
    stems = [start] if in_string else [start, start[:-8] + _PART_OF_A_LITERAL.sub("", start[-8:]) or start]
    for stem in stems:
        in_number = not in_string and stem[-1] in "0123456789"
        for pair in _IN_STRING if in_string else _IN_NUMBER if in_number else _OUTSIDE:
            one, other = (stem + ending + "".join(reversed(closers)) for ending in pair)
            if parsed_arguments(one) is not None and parsed_arguments(other) is not None:
                return one, other, in_string or in_number
    return None


def _message(reply: Unfinished, field: str) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in reply.calls
    ]
    message = {"role": "assistant", "content": reply.content, "tool_calls": calls}
    return with_reasoning(message, field, reply.reasoning) if reply.reasoning else message
