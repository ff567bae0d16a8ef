"""Decoding a client's JSON in bounded memory: three bytes of it can make an object of eighty."""

import gc
import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, filterfalse
from typing import Any

import msgspec

MAX_DEPTH = 128
MAX_ITEMS = 1_200_000
"""Keys and values. A raw prompt of 2**20 token ids fits."""

_MAX_LONE_SURROGATES = 100_000
_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:%s(?!\\u[dD]%s)|(?<!\\u[dD]%s\\u[dD])%s)" % (_HIGH, _LOW, _HIGH, _LOW))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[{,:'))
# No JSON has these bytes, so they can stand for an escaped backslash while the other escapes are looked at.
_BACKSLASH, _STAND_IN = rb"\\", b"\0\0"


class TooLarge(ValueError):
    pass


def _finite(text: str) -> float:
    """msgspec takes 8 µs for a float such as 1e308, and a body can have a million."""
    if not math.isfinite(number := float(text)):
        raise ValueError("Number out of range")
    return number


parse_json = msgspec.json.Decoder(float_hook=_finite).decode


def decode(raw: bytes, parse: Callable[[bytes], Any] = parse_json) -> Any:
    """Raises ValueError. Half a surrogate pair, which a JavaScript client sends when it cuts a text, becomes U+FFFD."""
    if len(raw) > 2 * MAX_ITEMS:
        check_items([raw])
    try:
        try:
            document = parse(raw)
        except msgspec.DecodeError:
            if (repaired := replace_lone_surrogates(raw)) is raw:
                raise
            document = parse(repaired)
        too_deep = _is_too_deep(document)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return document


def memory_bytes(document: object) -> int:
    level, total = [document], 0
    while level:
        # A dict does not report text keys among what it refers to.
        keys = chain.from_iterable(item for item in level if isinstance(item, dict))
        items = [*level, *keys]
        # Once text beyond ASCII has been encoded, it keeps that form too. So that comes first, and is counted.
        with suppress(UnicodeEncodeError):
            msgspec.json.encode([item for item in items if isinstance(item, str) and not item.isascii()])
        total += sum(map(sys.getsizeof, items))
        total += sum(sys.getsizeof(b"") + len(item) for item in level if isinstance(item, msgspec.Raw))
        level = list(filterfalse(callable, gc.get_referents(*level)))  # An instance refers to its class too.
    return total


def text_of(value: object) -> str:
    """For a value that should be text. `str` would copy what is nested once for each level around it."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def check_items(texts: Iterable[bytes]) -> None:
    """Bounds the items in all the texts without parsing them, by counting the punctuation outside strings."""
    room = MAX_ITEMS
    for raw in texts:
        structure = raw.replace(_BACKSLASH, b"").replace(rb"\"", b"").translate(None, _NOT_STRUCTURE)
        if structure.count(b'"') > 2 * MAX_ITEMS or (room := room - sum(map(len, structure.split(b'"')[::2]))) < 0:
            raise TooLarge(f"it has more than {MAX_ITEMS:,} keys and values")


def replace_lone_surrogates(raw: bytes) -> bytes:
    if _STAND_IN[0] in raw or not _LONE_SURROGATE.search(raw):
        return raw
    repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", raw.replace(_BACKSLASH, _STAND_IN), count=_MAX_LONE_SURROGATES)
    if count == _MAX_LONE_SURROGATES:
        raise TooLarge(f"it has {_MAX_LONE_SURROGATES:,} halves of surrogate pairs, or more")
    return repaired.replace(_STAND_IN, _BACKSLASH)


def _is_too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        # What a list or a dict refers to is what it holds, and this finds it ten times as fast as a loop.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(item, dict | list) for item in level)
