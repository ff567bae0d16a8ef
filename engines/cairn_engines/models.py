"""The models that a server lists, and making sure that it still has the one that a request is for.

A server may be restarted with another model between two probes, and most answer whatever `model` a request names.
"""

import asyncio
import math
import time

import msgspec

from cairn_engines.client import Client, ServerError
from cairn_engines.wire import Text

# No server restarts in less time, and a busy one is not asked before every request.
_CONFIRMED_S = 0.1


class ListedModel(msgspec.Struct):
    id: Text
    owned_by: Text | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[ListedModel]


async def listed_models(client: Client) -> list[ListedModel]:
    models = msgspec.json.decode(await client.read("/v1/models"), type=_Models).data
    if not models:
        raise ServerError(503, "It lists no model.")
    return models


async def listed_model(client: Client, preferred: str | None) -> ListedModel:
    """One with no name, from a server that has no such list."""
    try:
        models = await listed_models(client)
    except ServerError as error:
        if error.status != 404:
            raise
        return ListedModel("")
    return next((one for one in models if one.id == preferred), models[0])


class ModelCheck:
    def __init__(self, client: Client) -> None:
        self._client, self._asking = client, asyncio.Lock()
        self._model, self._confirmed_at = "", -math.inf

    async def confirm(self, model: str) -> None:
        """Call it just before sending the request, after any wait. Calls that come together share one answer."""
        async with self._asking:
            if model == self._model and time.monotonic() < self._confirmed_at + _CONFIRMED_S:
                return
            if not any(listed.id == model for listed in await listed_models(self._client)):
                raise ServerError(503, f"It no longer serves {model}.")
            self._model, self._confirmed_at = model, time.monotonic()
