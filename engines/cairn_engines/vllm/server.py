"""The HTTP API of one vLLM server."""

import asyncio
import logging
import math
import secrets
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec

from cairn_engines.client import MAX_BODY_BYTES, Client, Response, ServerError
from cairn_engines.interface import Target
from cairn_engines.models import ListedModel, listed_models
from cairn_engines.pending_calls import PendingCalls
from cairn_engines.releases import Supported
from cairn_engines.retention import CacheTest, Retention
from cairn_engines.tokens import Tokens, split_tokens
from cairn_engines.vllm.detached import Detached
from cairn_engines.vllm.lora import Loras
from cairn_engines.vllm.media import has_media, with_scoped_media
from cairn_engines.vllm.metrics import Metrics, MetricsPage
from cairn_engines.vllm.prompt import Media, Prompt
from cairn_engines.watchdog import Watchdog
from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH, LIMIT_FIELDS, Count, Text
from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.canonical import content_parts, digest
from cairn_prompt.reasoning import FIELDS
from cairn_prompt.reframing import REFRAME, reframed, without_reframing
from cairn_store.connection import StoreUnavailable
from cairn_store.token_records import TokenRecords

log = logging.getLogger(__name__)

_RENDER_PATH = CHAT_PATH + "/render"
# It lacks --enable-scale-out, or a proxy hides the route.
_NO_SUCH_ROUTE = (403, 404)
_TEXT_KEYS = {"type", "text", "cache_control"}
_SUPPORTED = Supported("vLLM", (0, 33), (0, 36))
_NO_RENDER_ROUTE = "Sampled tokens are not reused, because it has no render route: it needs --enable-scale-out."
_IGNORES_TOKENS = (
    "Sampled tokens are not reused, streams not continued and DeepSeek V4's history not rewritten, "
    "because it ignores a chat's token ids: it needs --enable-prompt-token-ids."
)
_NO_CACHE_SIZE = "Conversations are not kept within its cache, because its metrics do not give the size."
_PAGE_S = 0.5


@dataclass
class _Reading:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    page: MetricsPage | Exception = field(default_factory=lambda: MetricsPage(""))
    read_at: float = -math.inf


_READINGS: WeakValueDictionary[str, _Reading] = WeakValueDictionary()


class _Version(msgspec.Struct):
    version: Text


class _Span(msgspec.Struct):
    offset: Count
    length: Count


class _Features(msgspec.Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Span]]


class _Rendered(msgspec.Struct):
    token_ids: None
    """They have been split off."""
    features: _Features | None = None

    @property
    def media(self) -> tuple[Media, ...]:
        features = self.features or _Features({}, {})
        found = (
            Media(span.offset, span.offset + span.length, zlib.crc32(name.encode()))
            for kind, spans in features.mm_placeholders.items()
            for span, name in zip(spans, features.mm_hashes[kind], strict=True)
        )
        return tuple(sorted(found))


class VllmServer(Client):
    """A server, or one of its data-parallel ranks."""

    def __init__(self, target: Target) -> None:
        placement = {} if target.rank is None else {"X-data-parallel-rank": str(target.rank)}
        super().__init__(target.session, target.url, target.token, placement)
        self._rank, self._token_records = target.rank, TokenRecords(target.redis)
        self._address = target.url if target.rank is None else f"{target.url}#{target.rank}"
        self._reading = _READINGS.setdefault(target.url, _Reading())
        self.metrics, self.retention = Metrics(), Retention(target.name, self._keeps_replies)
        self.model, self.loras = ListedModel(""), Loras(self)
        self.seconds_per_transfer: float | None = None
        """The mean of the newest transfers to it."""
        self._flushed_at = self.runs = 0
        self._version: str | None = None
        self._has_render_route = self._takes_tokens = True
        self._limits_thinking: bool | None = None
        self._pending, self._watchdog = PendingCalls(), Watchdog()
        self.detached = Detached()

    @property
    def notes(self) -> list[str]:
        """The features that are off, and why."""
        notes = {
            _SUPPORTED.note(self._version or ""): True,
            self.retention.note: True,
            self.loras.note: True,
            _NO_RENDER_ROUTE: not self._has_render_route,
            _IGNORES_TOKENS: self._has_render_route and not self._takes_tokens,
            _NO_CACHE_SIZE: self.metrics.cache_tokens is None,
        }
        return [note for note, holds in notes.items() if note and holds]

    @property
    def boot(self) -> str:
        return f"{self.metrics.started} {self._flushed_at}"

    @property
    def holder(self) -> str:
        return digest(f"{self._address} {self.boot}".encode())[:8]

    @property
    def context_tokens(self) -> int:
        return self.model.max_model_len or 2**31

    def salt(self, tenant: str) -> Json:
        """A salt is only a key of this server's own cache, so servers that share state need not agree on it."""
        return {"cache_salt": digest(f"{tenant} {self._flushed_at}".encode())}

    async def flush(self) -> None:
        """Its cache may hold wrong state. A new salt puts all of that out of reach, for every router."""
        log.warning("%s may have read stale state, so its cache is no longer used", self.url)
        self._flushed_at = time.time_ns() // 10**6
        await self._share_flush()

    async def open(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None, max_bytes: int = MAX_BODY_BYTES
    ) -> Response:
        if path in (CHAT_PATH, COMPLETIONS_PATH):
            self._watchdog.asked()
        return await super().open(path, body, headers, max_bytes)

    async def refresh(self) -> None:
        try:
            [self.model, *loras], now = await listed_models(self), await self._recent_metrics()
            self.loras.listed(lora.id for lora in loras)
            self._watchdog.check(now.progress, now.busy, self._compute_a_token)
        except BaseException:  # A probe that times out is cancelled.
            self._pending.give_up()
            raise
        before, self.metrics = self.metrics, now
        # With several API processes, it does not say when it started. Its counters start again, though.
        if was_reset := not now.started and now.computed_tokens < before.computed_tokens:
            self._flushed_at = time.time_ns() // 10**6
        if was_reset or now.started != before.started:
            self._has_render_route, self._limits_thinking, self._version = True, None, None
            self.runs += 1
        elif now.transfers > before.transfers:
            self.seconds_per_transfer = (now.transfer_s - before.transfer_s) / (now.transfers - before.transfers)
        if self._version is None:
            self._takes_tokens = await self.takes_tokens()
            self._version = await self._read_version()
        await self._share_flush()
        await self.retention.learn(self.runs)

    async def read_metrics(self) -> Metrics:
        return (await self._read_page()).of(self._rank)

    async def _read_page(self) -> MetricsPage:
        return MetricsPage((await self.read("/metrics")).decode())

    async def _recent_metrics(self) -> Metrics:
        """The page has all ranks on it, so they share one reading, or its failure."""
        if self._rank is None:
            return await self.read_metrics()
        async with (reading := self._reading).lock:
            if time.monotonic() > reading.read_at + _PAGE_S:
                try:
                    reading.page = await self._read_page()
                except Exception as error:
                    reading.page = error
                reading.read_at = time.monotonic()
        if isinstance(reading.page, Exception):
            raise reading.page
        return reading.page.of(self._rank)

    async def _read_version(self) -> str:
        try:
            return msgspec.json.decode(await self.read("/version"), type=_Version).version
        except (ServerError, msgspec.DecodeError):
            return ""

    async def takes_tokens(self) -> bool:
        """Whether token ids take the place of a chat's messages. A server that ignores them does not say so."""
        given = Tokens.of([100, 101])
        chat = {"model": self.model.id, "messages": [{"role": "user", "content": "Hello"}]}
        try:
            page = await self.read(_RENDER_PATH, Prompt(CHAT_PATH, chat, given, exact=True).whole(0).body)
        except ServerError as error:
            self._has_render_route = error.status not in _NO_SUCH_ROUTE
            return False
        return given.same_as(split_tokens(page, b"token_ids")[0])

    async def _keeps_replies(self) -> bool:
        test = CacheTest(self, {"model": self.model.id, "priority": -1}, "--enable-prompt-tokens-details")
        return await test.keeps_replies(self.metrics.unit)

    def while_answering(self) -> AbstractAsyncContextManager[object]:
        """For a hand-over, which is cheap to give up: raises TimeoutError as soon as a probe of this server fails."""
        return self._pending.unless_hung()

    async def render(self, path: str, body: Json) -> Prompt:
        prompt = await (self.render_chat(body) if path == CHAT_PATH else self._render_text(path, body))
        if len(prompt.tokens) >= self.context_tokens:
            raise ServerError.too_long(len(prompt.tokens), self.context_tokens)
        if path == CHAT_PATH and body.get("continue_final_message") and await self._closes_last_message(prompt, body):
            raise ServerError(400, "This model cannot continue the assistant's message. End with a user's.")
        return prompt

    async def _closes_last_message(self, prompt: Prompt, chat: Json) -> bool:
        """The formats that vLLM renders in code, those of DeepSeek V4 and gpt-oss, ignore the request not to."""
        text = "".join(part.get("text") or "" for part in content_parts(chat["messages"][-1]))
        if (await self.spell(prompt.tokens.ids[-64:].tolist())).rstrip().endswith(text.rstrip()[-8:]):
            return False
        return prompt.tokens.same_as((await self.render_chat(chat | {"continue_final_message": False})).tokens)

    async def count_prompts(self, path: str, body: Json) -> int:
        """The tokens that a request has the server compute. It may have several prompts, or ask for them to be cut."""

        async def count(prompt: str | list[int]) -> int:
            return await self.count_tokens(prompt) if isinstance(prompt, str) else len(prompt)

        if path == CHAT_PATH:
            # The render route refuses beam search, and without that, several greedy choices.
            chat = without_reframing(body) | {"use_beam_search": False, "n": 1}
            counts = [len((await self.render_chat(chat)).tokens)]
        else:
            given = body["prompt"]
            several = [one for one in given if not isinstance(one, int)] if isinstance(given, list) else []
            counts = [await count(one) for one in several or [given]]
        cut = body.get("truncate_prompt_tokens")
        most = cut if isinstance(cut, int) and cut > 0 else self.context_tokens
        return sum(min(one, most) for one in counts)

    async def spell(self, tokens: list[int]) -> str:
        return text_of((await self.call("/detokenize", {"tokens": tokens}))["prompt"])

    async def apply_template(self, chat: Json) -> str:
        """It is for no team, so its media share a cache with nobody's."""
        rendered = await self.render_chat(with_scoped_media(chat, secrets.token_hex(16)))
        return await self.spell(rendered.tokens.ids.tolist())

    async def template_text(self) -> str:
        try:
            template = (await self.call("/tokenizer_info")).get("chat_template")
        except ServerError:
            return ""  # It was started without --enable-tokenizer-info-endpoint.
        return template if isinstance(template, str) else ""

    async def count_tokens(self, text: str) -> int:
        return len(await self._encode(text))

    async def limits_thinking(self) -> bool:
        """It refuses a budget unless its reasoning parser knows where reasoning starts and ends. No route tells."""
        if self._limits_thinking is None:
            trial = {"model": self.model.id, "prompt": [0], "max_tokens": 1, "thinking_token_budget": 1, "priority": -1}
            try:
                await self.read(COMPLETIONS_PATH, trial)
                self._limits_thinking = True
            except ServerError as error:
                if error.status != 400:
                    raise
                log.warning("`budget_tokens` has no effect on %s: %s", self.url, error.message)
                self._limits_thinking = False
        return self._limits_thinking

    async def _compute_a_token(self) -> None:
        await self.read(COMPLETIONS_PATH, {"model": self.model.id, "prompt": [0], "max_tokens": 1})

    async def render_chat(self, chat: Json) -> Prompt:
        async def render(marked: Json) -> Sequence[int]:
            return (await self._render_as_is(marked)).tokens.ids

        plain = without_reframing(chat)
        if REFRAME in chat and self._takes_tokens and self._has_render_route and _is_text(chat):
            tokens = await reframed(chat, render, self._encode)
            if tokens and self._has_render_route:  # That call may have found the route missing.
                return Prompt(CHAT_PATH, plain, Tokens.of(tokens), exact=True)
        return await self._render_as_is(plain)

    async def _encode(self, text: str) -> Sequence[int]:
        return (await self._tokenize({"prompt": text, "add_special_tokens": False})).ids

    async def _render_as_is(self, chat: Json) -> Prompt:
        if self._has_render_route:
            # With a limit on the output, a prompt that fits could be refused.
            unlimited = {name: value for name, value in chat.items() if name not in LIMIT_FIELDS}
            try:
                page = await self.read(_RENDER_PATH, unlimited | {"mm_payload": "none"})
            except ServerError as error:
                if error.status not in _NO_SUCH_ROUTE:
                    raise
                self._has_render_route = False
            else:
                tokens, rest = split_tokens(page, b"token_ids")
                media = msgspec.json.decode(rest, type=_Rendered).media
                if tokens is None:
                    raise ServerError(502, "It rendered no tokens.")
                is_text = _is_text(chat)
                if not (is_text or media) and has_media(chat):  # For gpt-oss, it leaves them out.
                    raise ServerError(400, "This model takes only text.")
                return Prompt(CHAT_PATH, chat, tokens, self._takes_tokens and is_text, media)
        # This route reads fewer of a chat's fields, and does not tell where images are.
        effort = chat.get("reasoning_effort")
        settings = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        request = chat | {"chat_template_kwargs": settings | (chat.get("chat_template_kwargs") or {})}
        return Prompt(CHAT_PATH, chat, await self._tokenize(request))

    async def _render_text(self, path: str, body: Json) -> Prompt:
        given = body["prompt"]
        request: Json = {name: body[name] for name in ("model", "prompt", "add_special_tokens") if name in body}
        return Prompt(path, body, await self._tokenize(request) if isinstance(given, str) else Tokens.of(given))

    async def _tokenize(self, request: Json) -> Tokens:
        return Tokens.of((await self.call("/tokenize", request))["tokens"])

    async def _share_flush(self) -> None:
        with suppress(StoreUnavailable):
            shared = await self._token_records.share_flush(self._address, self._flushed_at)
            self._flushed_at = max(self._flushed_at, shared)


def _is_text(chat: Json) -> bool:
    """vLLM silently ignores the tokens that it is given if a part has so much as a null under a medium's name."""
    parts = (
        part for message in chat["messages"] if isinstance(message.get("content"), list) for part in message["content"]
    )
    thoughts = (message[name] for name in FIELDS for message in chat["messages"] if name in message)
    plain = all(part["type"] == "text" and part.keys() <= _TEXT_KEYS for part in parts)
    return plain and not any(isinstance(thought, dict) for thought in thoughts)
