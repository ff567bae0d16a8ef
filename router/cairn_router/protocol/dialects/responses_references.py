"""The ids of a response's items, by which an `item_reference` names a part of an earlier reply."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.reasoning import split_reasoning
from cairn_router.protocol.dialects.chat_form import objects_in
from cairn_router.protocol.dialects.translation import Kind

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ITEM_ID = re.compile(r"(rs|msg|fc)_([0-9a-f]{1,64})_([0-9]{1,6})")
_LOST = {"content": "[This reply is no longer available.]"}


def item_id(request_id: str, kind: Kind, number: int) -> str:
    """`number` counts the reply's items of that kind."""
    return f"{_PREFIXES[kind]}_{request_id.removeprefix('req_')}_{number}"


def referred_requests(document: Any) -> list[str]:
    found = map(_reference, objects_in(document, "input"))
    return list(dict.fromkeys(f"req_{match[2]}" for match in found if match))


def resolve(document: Any, replies: Mapping[str, Json]) -> int:
    """Replaces each reference to a reply with its item, or with a placeholder. Returns how many replies are lost."""
    for item in objects_in(document, "input"):
        if _is_reference(item):
            item["type"] = "item_reference"
    if referred := referred_requests(document):
        document["input"] = list(_resolved(document["input"], replies))
    return len(referred - replies.keys())


def _resolved(items: list[Any], replies: Mapping[str, Json]) -> Iterator[Any]:
    """An item is given once, so that a short request cannot grow without bound."""
    given, items_of = set(), cache(lambda request, prefix: _items(replies.get(request) or _LOST, prefix))
    for item in items:
        if not (match := isinstance(item, dict) and _reference(item)):
            yield item
            continue
        reply = replies.get(f"req_{match[2]}")
        prefix, number = (match[1], int(match[3])) if reply else (match[1].replace("fc", "msg"), 0)
        if (key := (prefix, match[2], number)) not in given:
            given.add(key)
            yield from items_of(f"req_{match[2]}", prefix)[number : number + 1]


def _items(reply: Json, prefix: str) -> list[Json]:
    """Text that was streamed as several items is stored as one, which the first stands for."""
    if prefix == "rs":
        return [{"type": "reasoning", "content": [{"text": split_reasoning(reply)[0]}]}]
    if prefix == "msg":
        return [{"type": "message", "role": "assistant", "content": reply["content"]}]
    calls = reply.get("tool_calls") or ()
    return [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def _is_reference(item: Json) -> bool:
    """A reference may go without its `type`, as a message may."""
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _reference(item: Json) -> re.Match[str] | None:
    return _ITEM_ID.fullmatch(text_of(item.get("id"))) if _is_reference(item) else None
