"""The content blocks of Anthropic's Messages API, and their parts in the chat form."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_router.protocol import foreign_blocks
from cairn_router.protocol.dialects.chat_form import checked, image_part, text_part, wrap_unknown


class Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    media_type: str
    data: str


class _Url(Struct, tag="url"):
    url: str


class Image(Struct, tag="image"):
    source: _Base64 | _Url


class Other(Struct, tag="other"):
    """Any type that has no struct in its place."""

    block: Json


class Thinking(Struct, tag="thinking"):
    thinking: str


class Redacted(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image | Other] | None = None
    is_error: bool | None = None
    status: str | None = None


class Compaction(Struct, tag="compaction"):
    content: str | None = None
    """None if the compaction failed."""
    tool_changes: list[Json] | None = None


_SHOWN = ("text", "image")
_KNOWN = {
    "system": ("text",),
    "user": (*_SHOWN, "tool_result", "compaction"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "compaction"),
}


def wrap_other_blocks(messages: Iterable[Json]) -> None:
    for message in messages:
        for block in wrap_unknown(message.get("content"), _KNOWN.get(text_of(message.get("role")), ())):
            if block.get("type") == "tool_result":
                wrap_unknown(block.get("content"), _SHOWN)


def parts(content: str | Iterable[Text | Image | Other]) -> Iterator[Json]:
    for block in [Text(content)] if isinstance(content, str) else content:
        if isinstance(block, Text):
            yield text_part(block.text)
        elif isinstance(block, Other):
            yield from _other_parts(block.block)
        elif isinstance(source := block.source, _Url):
            yield image_part(source.url)
        else:
            yield image_part(f"data:{source.media_type};base64,{source.data}")


def _other_parts(block: Json) -> Iterator[Json]:
    """A text to read is given as it is, after the rest of its block."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(body)}}:
            heading = block | {"source": None}
        case {"type": "document", "source": {"type": "content", "content": str() | list() as body}}:
            heading = block | {"source": None}
        case {"type": "search_result", "content": list(body)}:
            heading = block | {"content": None}
        case _:
            heading, body = block, []
    yield text_part(foreign_blocks.as_text(heading))
    wrap_unknown(body, _SHOWN)
    yield from parts(body if isinstance(body, str) else checked(body, list[Text | Image | Other]))
