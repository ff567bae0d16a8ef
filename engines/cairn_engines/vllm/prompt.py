"""A rendered request, and the requests that compute a part of it. Pure."""

from array import array
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from cairn_engines.tokens import Tokens
from cairn_engines.wire import COMPLETIONS_PATH, LIMIT_FIELDS
from cairn_prompt import Json

HANDLE_FIELD = "kv_transfer_params"

_NOT_FOR_ONE_TOKEN = (*LIMIT_FIELDS, "min_tokens", "stop", "stream", "stream_options", "thinking_token_budget")


class Media(NamedTuple):
    start: int
    end: int
    checksum: int
    """32 bits of the server's own name for it."""


@dataclass(frozen=True)
class Call:
    path: str
    body: Json
    tokens: Tokens
    """What the server must read it as."""

    def ahead_of_queue(self) -> Self:
        """A server without --scheduling-policy=priority ignores this."""
        return replace(self, body=self.body | {"priority": -1})

    def with_handle(self, fields: Json) -> Json:
        return self.body | {HANDLE_FIELD: self.body.get(HANDLE_FIELD, {}) | fields}


@dataclass(frozen=True)
class Prompt:
    path: str
    body: Json
    tokens: Tokens
    exact: bool = False
    """The server takes these tokens in place of its own rendering."""
    media: tuple[Media, ...] = ()

    @cached_property
    def identity(self) -> "array[int]":
        """The tokens, made to differ wherever an image does: all images have the same placeholders."""
        tokens = self.tokens.ids[:]
        for one in self.media:
            tokens[one.start] = 2**32 - 1 - one.checksum // 4
        return tokens

    @property
    def ends_with_user(self) -> bool:
        return "messages" in self.body and self.body["messages"][-1]["role"] == "user"

    def whole(self, context_tokens: int) -> Call:
        """The client's request, with no more output asked for than there is room."""
        room = context_tokens - len(self.tokens)
        limits = {name: min(self.body[name], room) for name in LIMIT_FIELDS if isinstance(self.body.get(name), int)}
        given = {HANDLE_FIELD: {"prompt_token_ids": self.tokens.json}} if self.exact else {}
        return Call(self.path, self.body | limits | given, self.tokens)

    def can_cut(self, count: int) -> bool:
        """vLLM truncates a chat only after all of its media."""
        return not self.media or count <= self.media[0].start or count >= self.media[-1].end

    def cut(self, count: int) -> Call:
        """Computes the first tokens, and generates one."""
        tokens = self.tokens.first(count)
        # All of an inexact prompt is only ever computed for a server that will render it for itself.
        as_tokens = self.exact or (count < len(self.tokens) and (not self.media or count <= self.media[0].start))
        if as_tokens:
            return Call(COMPLETIONS_PATH, {"model": self.body["model"], "prompt": tokens.json, "max_tokens": 1}, tokens)
        body = {name: value for name, value in self.body.items() if name not in _NOT_FOR_ONE_TOKEN}
        body |= {"max_tokens": 1, "return_token_ids": True}
        cutting = {"truncate_prompt_tokens": count, "truncation_side": "right"} if count < len(self.tokens) else {}
        return Call(self.path, body | cutting, tokens)
