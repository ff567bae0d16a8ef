"""Naming a request's media for vLLM. Pure.

Its caches of processed and encoded media ignore `cache_salt`. By their speed, they would tell one team which images
another has sent. They do go by a part's `uuid`.
"""

from cairn_prompt import Json
from cairn_prompt.canonical import content_parts, digest

_TYPES = ("image_url", "video_url", "audio_url", "input_audio")


def with_scoped_media(body: Json, scope: str) -> Json:
    if "messages" not in body:
        return body
    return body | {"messages": [_scoped_message(message, scope) for message in body["messages"]]}


def has_media(chat: Json) -> bool:
    return any(part["type"] in _TYPES for message in chat["messages"] for part in content_parts(message))


def _scoped_message(message: Json, scope: str) -> Json:
    parts = message.get("content")
    if not isinstance(parts, list) or not any(part["type"] in _TYPES for part in parts):
        return message
    return message | {"content": [_scoped_part(part, scope) for part in parts]}


def _scoped_part(part: Json, scope: str) -> Json:
    """What is behind a URL may change, so that is left to the server's own hash."""
    kind = part["type"]
    source = part.get(kind) if kind in _TYPES else None
    data = source.get("data" if kind == "input_audio" else "url") if isinstance(source, dict) else None
    if not isinstance(data, str) or data.startswith(("http:", "https:")):
        return part
    # Given a `uuid`, the server goes by a part's keys and not by its type, so no other medium's may stay.
    return {"type": kind, kind: source, "uuid": digest(f"{digest(scope.encode())} {kind} {data}".encode())}
