"""Any OpenAI server. It gets affinity, and its own prefix cache does the rest."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from cairn_prompt import Json
from cairn_router.engines.engine import Answer, Order, Reached
from cairn_worker.client import Client, ServerError
from cairn_worker.wire import Primed, Status


class ListedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[ListedModel]


async def listed_models(client: Client) -> list[ListedModel]:
    models = msgspec.json.decode(await client.read("/v1/models"), type=_Models).data
    if not models:
        raise ServerError(503, "It lists no model.")
    return models


def streamed(body: Json) -> Json:
    """The request as a stream that ends with its token counts."""
    return body | {"stream": True, "stream_options": (body.get("stream_options") or {}) | {"include_usage": True}}


class OpenAiEngine:
    shares_state = False
    renderer = None

    def __init__(self, client: Client) -> None:
        self._client = client

    async def status(self) -> Status:
        return Status(model=(await listed_models(self._client))[0].id)

    @asynccontextmanager
    async def decode(self, order: Order) -> AsyncIterator[Answer]:
        body = streamed(order.body) if order.body.get("stream") else order.body
        async with await self._client.open(order.path, body) as response:
            yield Answer(response)

    async def prefill_ahead(self, order: Order, reached: Reached) -> Primed:
        """The OpenAI API has no way to render a prompt, so the stable prefix cannot be known."""
        return Primed()
