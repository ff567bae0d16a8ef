"""Blocks of a history that the chat form has no place for, as text. To refuse one would end its conversation."""

import base64
import re
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client import Counter

from cairn_prompt import Json

COUNTER = Counter(
    "cairn_blocks_as_text", "Blocks of a history that the model was given as text.", ["type"], registry=None
)

_LABELS = ("compaction", "document", "file", "input_file", "item_reference", "search_result", "tool_reference")
# Clients move these from one block to the next, which must not change the prompt.
_CACHE_FIELDS = ("cache_control", "prompt_cache_breakpoint")
_OPAQUE_FIELDS = ("encrypted_", "signature")
_UNREADABLE = "[left out: you cannot read this format]"
# A group that may repeat without end takes a hundred bytes of memory each time.
_DATA_URL = re.compile(r"data:([\w.+/-]*)(?:;[\w=-]+){0,16}?;base64,")
_BASE64 = re.compile(r"[\w+/-]{1024,}+={0,2}", re.ASCII)
_TEXT_TYPES = ("text/", "application/json")
# JSON takes six characters for each of these, and what has many is no text.
_CONTROLS, _MIN_PRINTED_SHARE = bytes(set(range(32)) - set(b"\t\n\r")), 0.8


def count(kind: str) -> None:
    COUNTER.labels(kind if kind in _LABELS else "other").inc()


def as_text(block: Json) -> str:
    """The block's JSON, with a note in place of whatever is binary or encrypted."""
    count(block["type"])
    return msgspec.json.encode(_readable(block)).decode()


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if isinstance(value, str):
        if url := _DATA_URL.match(value):
            return _decoded(url[1], value[url.end() :])
        return _UNREADABLE if _BASE64.fullmatch(value) else value
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        value = value | {"data": _decoded(value.get("media_type"), value.get("data"))}
    return {
        name: _UNREADABLE if name.startswith(_OPAQUE_FIELDS) else _readable(inner)
        for name, inner in value.items()
        if inner is not None and name not in _CACHE_FIELDS
    }


def _decoded(media_type: object, data: object) -> str:
    if isinstance(media_type, str) and isinstance(data, str) and media_type.startswith(_TEXT_TYPES):
        with suppress(ValueError):
            text = base64.b64decode(data)
            if len(text.translate(None, _CONTROLS)) >= _MIN_PRINTED_SHARE * len(text):
                return text.decode()
    return _UNREADABLE


for _label in (*_LABELS, "other"):
    COUNTER.labels(_label)
