"""The HTTP API of one SGLang server, or of one of its data-parallel ranks."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from urllib.parse import urlsplit

import msgspec

from cairn_engines.client import Client, ServerError
from cairn_engines.interface import Target
from cairn_engines.models import ListedModel, ModelCheck, listed_models
from cairn_engines.retention import CacheTest, Retention
from cairn_engines.sglang.prompt import check_size, is_exact, text_bytes, with_all_tools
from cairn_engines.sglang.state import Loads, RankLoad, Settings
from cairn_engines.tokens import Tokens, split_tokens
from cairn_engines.watchdog import Watchdog
from cairn_engines.wire import LIMIT_FIELDS
from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.canonical import digest
from cairn_prompt.reframing import REFRAME, reframed

# /tokenize refuses a stream, and a limit on the output with which a prompt that fits could be refused.
_NOT_FOR_RENDERING = ("stream", "stream_options", *LIMIT_FIELDS, "min_tokens", REFRAME)
# A multiple of every match unit.
_TEST_TOKENS = 1024
_LONG_TEXT_BYTES = 2**19


async def read_settings(client: Client) -> Settings:
    return msgspec.json.decode(await client.read("/server_info"), type=Settings)


class SglangServer(Client):
    def __init__(self, target: Target) -> None:
        super().__init__(target.session, target.url, target.token)
        self.rank = target.rank
        self.model, self.settings, self.load = ListedModel(""), Settings(), RankLoad()
        self.boot, self._processes = "", set[float]()
        self._tokenizing = asyncio.Lock()
        self.match_unit, self.names = 1, ModelCheck(self)
        self.retention, self.watchdog = Retention(target.name, self._test_cache), Watchdog()

    @property
    def host(self) -> str | None:
        return urlsplit(self.url).hostname

    @property
    def placement(self) -> Json:
        """The fields that bring a request to this rank."""
        return {} if self.rank is None else {"routed_dp_rank": self.rank}

    async def refresh(self) -> None:
        [self.model, *_] = await listed_models(self)
        now = msgspec.json.decode(await self.read("/v1/loads?include=core,memory"), type=Loads)
        if not (own := [load for load in now.loads if load.dp_rank == (self.rank or 0)]):
            raise ServerError(503, "It reports no load yet.")
        if now.process_start_time not in self._processes:
            await self._meet(now.process_start_time)
        self.load = own[0]
        # Not /health, after whose failure the server stays unready.
        self.watchdog.check(self.load.timestamp, self.load.busy, lambda: read_settings(self))
        if self.settings.disaggregation_mode != "decode":
            await self.retention.learn(self.boot)

    async def render_chat(self, chat: Json) -> Tokens:
        """The tokens to send in its place. If there can be none, those that the server makes of it, less its media."""

        async def render(marked: Json) -> Sequence[int]:
            return (await self._render_as_is(marked)).ids

        if not is_exact(chat):
            return await self._render_as_is(chat)
        tokens = await reframed(chat := with_all_tools(chat), render, self.encode)
        return Tokens.of(tokens) if tokens else await self._render_as_is(chat)

    async def render_text(self, text: str) -> Tokens:
        return await self._tokenize({"prompt": text})

    async def spell(self, tokens: list[int]) -> str:
        return text_of((await self.call("/detokenize", {"tokens": tokens, "skip_special_tokens": False}))["text"])

    async def apply_template(self, chat: Json) -> str:
        return await self.spell((await self.render_chat(chat)).ids.tolist())

    async def template_text(self) -> str:
        return ""  # No route gives it.

    async def count_tokens(self, text: str) -> int:
        return len(await self.encode(text))

    async def check_vocabulary(self, name: str, ids: list[int]) -> None:
        """A token id beyond it kills the server. Only this route checks ids."""
        try:
            await self.read("/detokenize", {"tokens": [max(ids)]})
        except ServerError as error:
            if error.status >= 500:
                raise
            raise ServerError(400, f"The server does not take the token ids in `{name}`: {error}") from error

    async def _meet(self, started: float) -> None:
        """Only for a new HTTP process, since its scheduler answers /server_info between two steps."""
        settings = await read_settings(self)
        self.settings = msgspec.structs.replace(settings, startup_time=msgspec.Raw())  # That holds the whole answer.
        boot = digest(bytes(settings.startup_time)) if settings.tokenizer_worker_num > 1 else str(started)
        if boot != self.boot or len(self._processes) >= settings.tokenizer_worker_num:
            self._processes.clear()
        self.boot = boot
        self._processes.add(started)

    async def _render_as_is(self, chat: Json) -> Tokens:
        request = {name: value for name, value in chat.items() if name not in _NOT_FOR_RENDERING}
        return await self._tokenize({"model": self.model.id} | request)

    async def encode(self, text: str) -> Sequence[int]:
        return (await self._tokenize({"prompt": text, "add_special_tokens": False})).ids

    async def _tokenize(self, request: Json) -> Tokens:
        check_size(size := text_bytes(request), self.settings)
        # Long ones go one at a time, so that probes and streams get their turn in between.
        async with self._tokenizing if size > _LONG_TEXT_BYTES else nullcontext():
            tokens, _ = split_tokens(await self.read("/tokenize", request), b"tokens")
        if tokens is None:
            raise ServerError(502, "It rendered no tokens.")
        return tokens

    async def _test_cache(self) -> bool:
        test = CacheTest(self, {"model": self.model.id} | self.placement, "--enable-cache-report")
        # Its page size does not tell: a hybrid model keeps its checkpoints further apart.
        self.match_unit = await test.match_unit(min(_TEST_TOKENS, 2 ** (self.settings.max_req_len.bit_length() - 2)))
        return self.settings.disaggregation_mode == "null" and await test.keeps_replies(self.match_unit)
