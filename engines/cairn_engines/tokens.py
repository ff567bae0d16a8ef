"""A prompt's token ids. Pure.

A long prompt has about 100,000, and making a Python list of them costs more than the rest of its request. So they stay
in the JSON that the engine wrote, are sent back as that, and are parsed at most once.
"""

import re
from array import array
from bisect import bisect_left
from functools import cached_property
from typing import Annotated, Self

import msgspec

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
"""JSON allows an integer of thousands of digits."""
MAX_SAMPLED = 2**21
"""The token ids that are kept of one reply."""

_decode = msgspec.json.Decoder(list[TokenId]).decode
# So many bytes are parsed at a time, which keeps the integers in the processor's cache.
_PIECE_BYTES = 2**14


class Tokens:
    def __init__(self, text: bytes, count: int | None = None) -> None:
        self._text, self._count = text, count

    @classmethod
    def of(cls, ids: list[int]) -> Self:
        return cls(msgspec.json.encode(ids), len(ids))

    def __len__(self) -> int:
        if self._count is None:
            self._count = len(self.ids)
        return self._count

    @property
    def json(self) -> msgspec.Raw:
        return msgspec.Raw(self._text)

    @cached_property
    def ids(self) -> "array[int]":
        ids, text, start = array("I"), self._text[:-1] + b",", 1
        while start < len(text):
            end = text.index(b",", min(start + _PIECE_BYTES, len(text) - 1))
            ids.fromlist(_decode(b"[%b]" % text[start:end]))
            start = end + 1
        return ids

    def same_as(self, other: Self | None) -> bool:
        return other is not None and (self._text == other._text or self.ids == other.ids)

    def first(self, count: int) -> Self:
        """At least one."""
        return self if count >= len(self) else type(self)(self._text.rsplit(b",", len(self) - count)[0] + b"]", count)

    def shared_with(self, other: Self) -> int:
        """How many ids both start with. One server must have written both, so that they are spaced alike."""
        ours, theirs = self._text[:-1] + b",", memoryview(other._text[:-1] + b",")
        same_bytes = bisect_left(range(len(theirs)), True, key=lambda at: not ours.startswith(theirs[: at + 1]))
        return max(0, len(self) - ours.count(b",", same_bytes))


def split_tokens(reply: bytes, field: bytes = b"prompt_token_ids") -> tuple[Tokens | None, bytes]:
    """The first list of ids with this name, and the JSON with null in its place. A string would escape the quotes."""
    if not (key := re.search(rb'"%b": ?(?=\[)' % field, reply)) or not (end := reply.find(b"]", key.end()) + 1):
        return None, reply
    return Tokens(reply[key.end() : end]), reply[: key.end()] + b"null" + reply[end:]
