"""The ways in which clients spell an assistant message's reasoning."""

import re

from cairn_prompt import Json

FIELDS = ("reasoning_content", "reasoning", "thinking")

# A reply that was cut off has no closing tag.
_INLINE = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)


def split_reasoning(message: Json) -> tuple[str, Json]:
    """Returns the reasoning, and the message without it. A `<think>` is reasoning only before all other content."""
    thoughts = [message[name] for name in FIELDS if isinstance(message.get(name), str)]
    bare = {name: value for name, value in message.items() if name not in FIELDS}
    match message.get("content"):
        case str(text):
            bare["content"] = _after_inline(text, thoughts)
        case list(parts):
            bare["content"] = _visible_parts(parts, thoughts) or ""
    distinct: dict[str, str] = {}
    for thought in thoughts:
        distinct.setdefault(thought.strip(), thought)
    return "\n\n".join(thought for text, thought in distinct.items() if text), bare


def _after_inline(text: str, thoughts: list[str]) -> str:
    start = 0
    while block := _INLINE.match(text, start):
        thoughts.append(block[1].strip())
        start = block.end()
    return text[start:]


def _visible_parts(parts: list[Json], thoughts: list[str]) -> list[Json]:
    visible: list[Json] = []
    for part in parts:
        if part["type"] == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif part["type"] != "text" or visible:
            visible.append(part)
        elif text := _after_inline(part["text"], thoughts):
            visible.append(part | {"text": text})
    return visible
