"""A vLLM server's LoRA adapters. Each is loaded by the first request that needs it, so adding one restarts nothing."""

import asyncio
import time
from collections.abc import Iterable

from cairn_engines.client import Client, ServerError
from cairn_engines.models import listed_models
from cairn_store.catalog import Lora

# Loading holds up the engine, so one that fails is not tried for every request.
_RETRY_S = 30
_NOTE_S = 600
_MAX_NOTE_CHARACTERS = 400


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
        self._loaded = set(names)

    async def load(self, lora: Lora) -> None:
        if lora.id in self._loaded:
            return
        async with self._loading:
            failed_at, cause = self._failures.get(lora.id, (None, ""))
            if failed_at and time.monotonic() < failed_at + _RETRY_S:
                raise ServerError(503, cause)
            if lora.id not in self._loaded:
                await self._send(lora)
                self._loaded.add(lora.id)
                self._failures.pop(lora.id, None)

    async def _send(self, lora: Lora) -> None:
        try:
            await self._client.read("/v1/load_lora_adapter", {"lora_name": lora.id, "lora_path": lora.path})
        except ServerError as error:
            # It refuses one that another router has just loaded.
            if all(model.id != lora.id for model in await listed_models(self._client)):
                cause = f"The adapter {lora.name} cannot be loaded: {error.message}"[:_MAX_NOTE_CHARACTERS]
                now = time.monotonic()
                self._failures = {name: one for name, one in self._failures.items() if now < one[0] + _NOTE_S}
                self._failures[lora.id] = now, cause
                raise ServerError(503, cause) from error
