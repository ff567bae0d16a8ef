"""A vLLM server's LoRA adapters. Each is loaded by the first request that needs it, so adding one restarts nothing."""

import asyncio
import time
from collections.abc import Iterable

import msgspec

from cairn_engines.client import Client, ServerError
from cairn_engines.models import listed_models
from cairn_engines.wire import COMPLETIONS_PATH
from cairn_store.catalog import Lora

# Loading holds up the engine, so one that fails is not tried for every request.
_RETRY_S = 30
_NOTE_S = 600
_MAX_NOTE_CHARACTERS = 400


class _Choice(msgspec.Struct):
    logprobs: object


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Loras:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._loaded: set[str] = set()
        self._loading = asyncio.Lock()
        self._failures: dict[str, tuple[float, str]] = {}

    @property
    def note(self) -> str:
        """Why the last one failed to load, if that was lately."""
        failed_at, cause = max(self._failures.values(), default=(0, ""))
        return cause if time.monotonic() < failed_at + _NOTE_S else ""

    def listed(self, names: Iterable[str]) -> None:
        """A server that has restarted has lost them."""
        self._loaded &= set(names)

    async def load(self, lora: Lora) -> None:
        if lora.id in self._loaded:
            return
        async with self._loading:
            failed_at, cause = self._failures.get(lora.id, (None, ""))
            if failed_at and time.monotonic() < failed_at + _RETRY_S:
                raise ServerError(503, cause)
            try:
                if lora.id not in self._loaded:
                    await self._load_and_try(lora)
            except ServerError as error:
                raise self._failed(lora, error) from error
            self._loaded.add(lora.id)
            self._failures.pop(lora.id, None)

    async def _load_and_try(self, lora: Lora) -> None:
        """vLLM takes an adapter whose layers match none of the model's, and then answers as the base model."""
        base, *listed = (model.id for model in await listed_models(self._client))
        try:
            if lora.id not in listed:
                await self._client.read("/v1/load_lora_adapter", {"lora_name": lora.id, "lora_path": lora.path})
        except ServerError:
            # It refuses one that another router has just loaded.
            if all(model.id != lora.id for model in await listed_models(self._client)):
                raise
        if await self._logprobs(lora.id) == await self._logprobs(base):
            raise ServerError(503, "It changes nothing, so its layers may be another model's.")

    async def _logprobs(self, model: str) -> object:
        trial = {"model": model, "prompt": "One, two,", "max_tokens": 1, "temperature": 0, "logprobs": 5}
        return msgspec.json.decode(await self._client.read(COMPLETIONS_PATH, trial), type=_Completion).choices

    def _failed(self, lora: Lora, error: ServerError) -> ServerError:
        cause, now = (
            f"The adapter {lora.name} cannot be loaded: {error.message}"[:_MAX_NOTE_CHARACTERS],
            time.monotonic(),
        )
        self._failures = {name: one for name, one in self._failures.items() if now < one[0] + _NOTE_S}
        self._failures[lora.id] = now, cause
        return ServerError(503, cause)
