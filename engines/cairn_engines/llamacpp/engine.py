"""llama.cpp, as the rest of Cairn sees it. Its two kinds of server speak different APIs."""

from contextlib import suppress

import msgspec

from cairn_engines.client import Client, ServerError
from cairn_engines.interface import Engine, Identity
from cairn_engines.llamacpp.fields import RESERVED
from cairn_engines.llamacpp.runtime import LlamaCppRuntime
from cairn_engines.llamacpp.stock_adapter import StockAdapter
from cairn_engines.llamacpp.worker_adapter import WorkerAdapter, worker_status
from cairn_engines.models import ListedModel


async def _identify_worker(client: Client, model: ListedModel) -> Identity | None:
    with suppress(ServerError, msgspec.DecodeError):
        status = await worker_status(client)
        return Identity(status.model, status.revision)
    return None


async def _identify_stock(client: Client, model: ListedModel) -> Identity | None:
    try:
        return Identity(model.id) if model.id and "total_slots" in await client.call("/props") else None
    except (ServerError, msgspec.DecodeError, TypeError) as error:
        if model.owned_by == "llamacpp" and isinstance(error, ServerError) and error.status == 503:
            raise  # It is still loading its model.
        return None


# The kinds are stored in the catalog: "cairn" is Cairn's own worker, and "llamacpp" a stock server.
LLAMACPP_WORKER = Engine(
    "cairn", WorkerAdapter, _identify_worker, RESERVED, transfers_kv=True, runtime=LlamaCppRuntime()
)
LLAMACPP_STOCK = Engine("llamacpp", StockAdapter, _identify_stock, RESERVED)
