"""Reading only what is new in a chat body. Most clients send the history again byte for byte. Pure."""

import re
import uuid
from collections.abc import Callable
from contextlib import suppress

import msgspec

from cairn_prompt import Json
from cairn_prompt.bounded_json import MOST_ITEMS
from cairn_router.body import check_body, check_length, decode_body
from cairn_router.errors import ApiError

# A shorter body is parsed as quickly. A longer one could pass a limit that is on the whole of it.
_LEAST_BYTES, _MOST_BYTES = 16 * 2**10, 2 * MOST_ITEMS
_BLOCK_BYTES, _SAMPLE_BYTES = 4096, 256
_MESSAGES = re.compile(rb'"messages"\s*:\s*(?=\[)')
_STAND_IN = {"role": "user", "content": uuid.uuid4().hex}
_STAND_IN_TEXT = b"[" + msgspec.json.encode(_STAND_IN)


class _Unparsed(msgspec.Struct):
    messages: msgspec.Raw


class Wording(msgspec.Struct, frozen=True):
    """A body as it was sent."""

    raw: bytes
    messages: list[Json]
    start: int
    end: int
    """Of the messages in it, from the array's opening bracket to the last one's closing brace."""
    key: int
    """By which a body that is the same up to `end` can find it."""


def read_chat(raw: bytes, team: str, recall: Callable[[int], Wording | None]) -> tuple[Json, Wording | None]:
    """The checked body, just as if all of it had been read."""
    if not _LEAST_BYTES <= len(raw) <= _MOST_BYTES:
        return check_body(decode_body(raw), chat=True), None
    keys = (_key(team, raw, end) for end in range(len(raw), _BLOCK_BYTES, -_BLOCK_BYTES))
    known = next(filter(None, map(recall, keys)), None)
    if known and raw.startswith(memoryview(known.raw)[: known.end]):
        abridged = b"".join((raw[: known.start], _STAND_IN_TEXT, raw[known.end :]))
        with suppress(ApiError):  # It would name a place in the abridged body.
            body = check_body(decode_body(abridged), chat=True)
            if body["messages"][0] == _STAND_IN:
                body["messages"][:1] = known.messages
                check_length(body, "messages")
                return body, _wording(team, raw, abridged, body["messages"])
    body = check_body(decode_body(raw), chat=True)
    return body, _wording(team, raw, raw, body["messages"])


def _wording(team: str, raw: bytes, parsed: bytes, messages: list[Json]) -> Wording | None:
    """`parsed` differs from `raw` only within the messages."""
    try:
        array = memoryview(msgspec.json.decode(parsed, type=_Unparsed).messages)
    except msgspec.DecodeError:
        return None  # It had to be mended.
    if not (name := _MESSAGES.search(parsed)) or not parsed.startswith(array, name.end()):
        return None
    last_message_end = parsed.rindex(b"}", 0, name.end() + len(array)) + 1
    end = len(raw) - len(parsed) + last_message_end
    return Wording(raw, messages, name.end(), end, _key(team, raw, end))


def _key(team: str, raw: bytes, end: int) -> int:
    """Of the last whole block before `end`."""
    boundary = end - end % _BLOCK_BYTES
    return hash((team, boundary, raw[boundary - _SAMPLE_BYTES : boundary]))
