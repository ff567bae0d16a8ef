"""A tool call's arguments: JSON inside a string, which a model may get wrong or leave unfinished."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from cairn_prompt import Json, bounded_json

NO_ARGUMENTS = "{}"


def parsed_arguments(text: str, parse: Callable[[bytes], Any] = bounded_json.parse_json) -> Json | None:
    """None unless it is a JSON object."""
    try:
        arguments = bounded_json.decode(text.encode(), parse)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def readable_arguments(arguments: object) -> str:
    """Engines refuse a history whose arguments are not a JSON object, which would end the conversation for good."""
    if isinstance(arguments, dict):
        return msgspec.json.encode(arguments).decode()
    if not isinstance(arguments, str) or parsed_arguments(arguments) is None:
        return NO_ARGUMENTS
    return bounded_json.replace_lone_surrogates(arguments.encode()).decode() if "\\u" in arguments else arguments


def check_size(arguments: Iterable[object]) -> None:
    """A history's arguments are all parsed, so they share one bound. Raises `bounded_json.TooLarge`."""
    texts = [text for text in arguments if isinstance(text, str)]
    if sum(map(len, texts)) > bounded_json.MAX_ITEMS:
        bounded_json.check_items(map(str.encode, texts))


def with_arguments(message: Json, arguments: list[str]) -> Json:
    """The message, with these arguments in its tool calls, in order."""
    calls = [
        call | {"function": call["function"] | {"arguments": text}} if call.get("function") else call
        for call, text in zip(message.get("tool_calls") or (), arguments, strict=True)
    ]
    return message | {"tool_calls": calls} if calls else message


def arguments_in(message: Json) -> list[object]:
    return [(call.get("function") or {}).get("arguments") for call in message.get("tool_calls") or ()]


def with_readable_calls(message: Json) -> Json:
    return with_arguments(message, list(map(readable_arguments, arguments_in(message))))
