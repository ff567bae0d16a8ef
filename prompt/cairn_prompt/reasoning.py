"""The ways in which clients spell an assistant message's reasoning."""

import re

from cairn_prompt import Json

FIELDS = ("reasoning_content", "reasoning", "thinking")
PART = "content[].thinking"
"""Stands for a field, where a template takes reasoning as a content part."""
BLANK = " "
"""A reasoning field's value for no reasoning. llama.cpp would leave out an empty field."""

_OPENING, _CLOSING = re.compile(r"\s*+<think>"), re.compile(r"</think>\s*+")
# Clients write one or two in a message. Two million fit, and would stall the router.
_MAX_THOUGHTS = 16


def split_reasoning(message: Json) -> tuple[str, Json]:
    """Returns the reasoning, and the message without it. A `<think>` is reasoning only before all other content."""
    bare, content, thoughts = message.copy(), message.get("content"), []
    for name in FIELDS:
        if name in bare and isinstance(thought := bare.pop(name), str):
            thoughts.append(thought)
    if isinstance(content, list):
        bare["content"] = _visible_parts(content, thoughts) or ""
    elif isinstance(content, str) and _OPENING.match(content):
        bare["content"] = _after_inline(content, thoughts, _known(thoughts))
    if len(thoughts) < 2:
        return thoughts[0] if thoughts and not thoughts[0].isspace() else "", bare
    distinct: dict[str, str] = {}
    for thought in thoughts:
        distinct.setdefault(thought.strip(), thought)
    return "\n\n".join(thought for text, thought in distinct.items() if text), bare


def with_reasoning(bare: Json, field: str, reasoning: str) -> Json:
    if field != PART:
        return bare | {field: reasoning}
    content = bare.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return bare | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def without_thinking_parts(message: Json) -> Json:
    """For a template that reads no thinking part. llama.cpp refuses such a part, and vLLM shows it as the answer."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": [part for part in content if part["type"] != "thinking"] or ""}


def visible_content(message: Json) -> str | list[Json]:
    """The message's content, without its reasoning."""
    content = message.get("content")
    if isinstance(content, str) and not _OPENING.match(content):
        return content
    return split_reasoning(message)[1].get("content") or ""


def mentions_closing_tag(message: Json) -> bool:
    """Whether its visible text has a `</think>` that does not end reasoning which the prompt opened."""
    reasoning, bare = split_reasoning(message)
    content = bare.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")
    before, tag, _ = text.partition("</think>")
    return bool(tag) and (bool(reasoning) or "<think>" in before or before.endswith((" ", "`")))


def _known(thoughts: list[str]) -> set[str]:
    return {thought.strip() for thought in thoughts} - {""}


def _after_inline(text: str, thoughts: list[str], known: set[str]) -> str:
    at = 0
    while len(thoughts) < _MAX_THOUGHTS and (opening := _OPENING.match(text, at)):
        # A reply that was cut off has no closing tag.
        closing = _CLOSING.search(text, opening.end())
        thought = text[opening.end() : closing.start() if closing else None]
        if _is_about_the_tag(thought, known, is_closed=bool(closing)):
            break
        thoughts.append(thought.strip())
        at = closing.end() if closing else len(text)
    return text[at:]


def _is_about_the_tag(thought: str, known: set[str], *, is_closed: bool) -> bool:
    """Whether the text only mentions the tag. Real reasoning can show any one of these signs, so it takes two."""
    reads_as_a_word, text = thought.startswith(" "), thought.strip()
    return bool(text) and text not in known and (not is_closed) + reads_as_a_word + bool(known) >= 2


def _visible_parts(parts: list[Json], thoughts: list[str]) -> list[Json]:
    visible: list[Json] = []
    known: set[str] = set()
    counted = 0
    for part in parts:
        known |= _known(thoughts[counted:])
        counted = len(thoughts)
        if part["type"] == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif part["type"] != "text" or visible:
            visible.append(part)
        elif text := _after_inline(part["text"], thoughts, known):
            visible.append(part | {"text": text})
    return visible
