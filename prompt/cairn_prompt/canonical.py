"""The form of a message that ignores what clients change without meaning to.

It is for recognising a conversation, and is never sent to a model.
"""

import hashlib
from typing import Any

import msgspec

from cairn_prompt import Json
from cairn_prompt.arguments import parsed_arguments
from cairn_prompt.reasoning import visible_content


def _number(text: str) -> float:
    """JavaScript clients send 1.0 back as 1, up to 1e21. Beyond that, five characters could also become 309 digits."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


_parse_arguments = msgspec.json.Decoder(float_hook=_number).decode


def sorted_json(value: object) -> bytes:
    """msgspec's own sort takes quadratic time for some orders of keys, and overflows the stack at 60,000."""
    return msgspec.json.encode(_in_order(value))


def _in_order(value: object) -> object:
    if isinstance(value, dict):
        return {name: _in_order(value[name]) for name in sorted(value)}
    return list(map(_in_order, value)) if isinstance(value, list) else value


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def is_system(message: Json) -> bool:
    return message["role"] in ("system", "developer")


def content_parts(message: Json) -> list[Json]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def canonical_message(message: Json) -> bytes:
    role = "system" if is_system(message) else message["role"]
    content = visible_content(message) if role == "assistant" else message.get("content") or ""
    parts = [content.strip()] if isinstance(content, str) else map(_canonical_part, content)
    calls = list(map(_canonical_call, given)) if (given := message.get("tool_calls")) else ()
    return sorted_json([role, list(filter(None, parts)), calls, message.get("tool_call_id") or None])


def canonical_head(body: Json) -> bytes:
    """The parts of a request, other than messages, that templates render."""
    tools = sorted(map(sorted_json, body.get("tools") or []))
    # Each is a string of JSON. It is quoted as bytes, since text with one emoji takes four bytes a character.
    quoted = [msgspec.Raw(b'"%b"' % tool.replace(b"\\", b"\\\\").replace(b'"', b'\\"')) for tool in tools]
    return sorted_json([template_settings(body), quoted])


def template_settings(body: Json) -> Json:
    return {name: body[name] for name in ("chat_template_kwargs", "reasoning_effort") if body.get(name)}


def _canonical_part(part: Json) -> object:
    return part["text"].strip() if part.get("type") == "text" else part


def _canonical_call(call: Json) -> list[Any]:
    """Arguments that are no object count as none, which is how they come back to the model."""
    function = call.get("function") or {}
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = parsed_arguments(arguments, _parse_arguments)
    return [call.get("id"), function.get("name"), arguments if isinstance(arguments, dict) else {}]
