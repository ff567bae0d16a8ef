"""What a server's prefix cache keeps. No metric tells, so it is tried.

With recurrent or sliding-window layers, an engine may keep a checkpoint only at the end of a prompt.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable

import msgspec

from cairn_engines.child_task import child_task
from cairn_engines.client import FAILURES, Client, ServerError
from cairn_engines.wire import COMPLETIONS_PATH, Count
from cairn_prompt import Json

log = logging.getLogger(__name__)

# An idle server answers within this, so its first turn has the result. A busy one's health probe must not wait longer.
_WAIT_S = 3
_RETRY_S = 60
# SGLang takes a prompt of zeros for an empty one.
_TOKEN = 100


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage


class CacheTest:
    """Each question is asked under a salt of its own, so that it finds nothing but what it has put there."""

    def __init__(self, server: Client, fields: Json, reporting_flag: str) -> None:
        self._server, self._fields, self._reporting_flag = server, fields, reporting_flag

    async def match_unit(self, span: int) -> int:
        """A prompt that ends one token short of a whole number of units loses all but one of the last unit's."""
        return max(1, span - await self._cached_after(span - 1, 1))

    async def keeps_replies(self, unit: int) -> bool:
        """The reply crosses the end of a match unit. If it was kept, a prompt that goes on from it finds that unit."""
        # Speculative decoding takes a unit off each match, so the prompt is long enough to leave one.
        length = 3 * unit - 1
        return await self._cached_after(length, 3) > length

    async def _cached_after(self, prompt_tokens: int, reply_tokens: int) -> int:
        fields = self._fields | {"cache_salt": secrets.token_hex(16), "ignore_eos": True, "return_token_ids": True}

        async def complete(prompt: list[int], tokens: int) -> _Completion:
            reply = await self._server.read(COMPLETIONS_PATH, fields | {"prompt": prompt, "max_tokens": tokens})
            return msgspec.json.decode(reply, type=_Completion)

        prompt = [_TOKEN] * prompt_tokens
        [reply] = (await complete(prompt, reply_tokens)).choices
        details = (await complete(prompt + reply.token_ids, 1)).usage.prompt_tokens_details
        if not (details and details.cached_tokens):
            raise ServerError(502, f"it reports no cached tokens, as without {self._reporting_flag}.")
        return details.cached_tokens


class Retention:
    def __init__(self, name: str, test: Callable[[], Awaitable[bool]]) -> None:
        self._name, self._test = name, test
        self._trying: asyncio.Task[None] | None = None
        self._run: object = None
        self._retry_at = math.inf
        self.keeps_replies = False
        """Until it is known. A reply is then prefilled again, which costs little if it was kept."""
        self.note = ""

    async def learn(self, run: object) -> None:
        """Call it with each health probe. It tries for each `run` of the server, until it can tell."""
        if run == self._run and time.monotonic() < self._retry_at:
            return
        if self._trying:
            self._trying.cancel()
        self._run, self._retry_at, self.keeps_replies = run, math.inf, False
        self._trying = child_task(self._try())
        await asyncio.wait([self._trying], timeout=_WAIT_S)

    async def _try(self) -> None:
        try:
            self.keeps_replies, self.note = await self._test(), ""
        except FAILURES as error:
            note = f"Its replies are prefilled again, because a test of its prefix cache failed: {str(error)[:300]}"
            if note != self.note:
                log.warning("%s: %s", self._name, note)
            self.note, self._retry_at = note, time.monotonic() + _RETRY_S
