"""A reply from vLLM, and what the router takes out of it."""

from array import array
from collections.abc import AsyncIterator

import msgspec

from cairn_engines import sse
from cairn_engines.adapter import streamed
from cairn_engines.client import Response, ServerError, TooLarge
from cairn_engines.tokens import MAX_SAMPLED, TokenId, Tokens, split_tokens
from cairn_engines.vllm.prompt import HANDLE_FIELD
from cairn_prompt import Json
from cairn_prompt.bounded_json import memory_bytes

_MAX_HANDLE_BYTES = 32 * 2**20
"""Some 900,000 block ids, as parsed."""


class _Choice(msgspec.Struct):
    token_ids: list[TokenId] | None = None


def with_token_ids(body: Json) -> Json:
    return streamed(body) | {"return_token_ids": True}


def pop_handle(reply: Json) -> Json | None:
    handle: Json | None = msgspec.convert(reply.pop(HANDLE_FIELD, None), Json | None)
    if handle and memory_bytes(handle) > _MAX_HANDLE_BYTES:
        raise TooLarge("Its transfer handle", _MAX_HANDLE_BYTES)
    return handle


def _first_error(payload: bytes) -> ServerError:
    """These words are for a request that failed as it was sampled, as when its grammar allows no token."""
    error = ServerError.in_stream(payload)
    error.after_prefill = error.message == "Internal server error"
    return error


class Stream:
    def __init__(self, response: Response, *, shows_token_ids: bool) -> None:
        self.response, self._shows_token_ids = response, shows_token_ids
        self._events = aiter(sse.Events(response))
        self._begun: list[bytes] = []
        self.sampled = array("I")
        self._before_end = 0
        self.handle: Json | None = None
        """A server with bidirectional transfer pins the reply's blocks for whoever takes this."""

    async def begin(self) -> Tokens | None:
        """Waits for output, and returns the prompt's tokens. A failed transfer shows in a chat's second chunk."""
        tokens = await self._read_ahead()
        await self._read_ahead()
        return tokens

    async def events(self) -> AsyncIterator[bytes]:
        if not self._begun:
            await self._read_ahead()
        while self._begun:
            yield self._begun.pop(0)
        async for payload in self._events:
            yield payload

    async def _read_ahead(self) -> Tokens | None:
        """Keeps one chunk for `events`, less the prompt's tokens, which would be slow for the relay to parse."""
        if not (payload := await anext(self._events, None)):
            raise ServerError(502, "Its stream ended before the reply began.")
        tokens, rest = split_tokens(payload)
        if payload != sse.DONE and msgspec.json.decode(rest, type=Json).get("error"):
            raise _first_error(payload)
        self._begun.append(payload if self._shows_token_ids else rest)
        return tokens

    def take_from(self, chunk: Json) -> None:
        """What is left is the client's."""
        if HANDLE_FIELD in chunk:
            self.handle = pop_handle(chunk) or self.handle
        for choice in chunk.get("choices") or ():
            self.sampled.extend(msgspec.convert(choice, _Choice).token_ids or ())
            if len(self.sampled) > MAX_SAMPLED:
                raise TooLarge("Its reply", MAX_SAMPLED, "tokens")
            if not choice.get("finish_reason"):
                self._before_end = len(self.sampled)
            if not self._shows_token_ids:
                choice.pop("token_ids", None)
                choice.pop("prompt_token_ids", None)
        if not self._shows_token_ids:
            chunk.pop("prompt_token_ids", None)

    def sampled_before_end(self) -> list[int]:
        return self.sampled[: self._before_end].tolist()

    async def chunks(self) -> AsyncIterator[tuple[Json, list[int]]]:
        """Each with its tokens."""
        async for payload in self.events():
            if payload != sse.DONE:
                chunk, count = msgspec.json.decode(payload, type=Json), len(self.sampled)
                if chunk.get("error"):
                    raise ServerError.in_stream(payload)
                self.take_from(chunk)
                yield chunk, self.sampled[count:].tolist()

    async def drain(self) -> None:
        async for _ in self.chunks():
            pass
