"""vLLM, as the rest of Cairn sees it."""

from contextlib import suppress

from cairn_engines.client import Client, ServerError
from cairn_engines.interface import Engine, Identity
from cairn_engines.models import ListedModel
from cairn_engines.vllm.adapter import VllmAdapter
from cairn_engines.vllm.fields import RESERVED
from cairn_engines.vllm.metrics import MetricsPage
from cairn_engines.vllm.runtime import VllmRuntime


async def _identify(client: Client, model: ListedModel) -> Identity | None:
    with suppress(ServerError):
        # Another router in front of vLLM passes the list on, but has metrics of its own.
        if model.owned_by == "vllm" and b"\nvllm:" in (page := await client.read("/metrics")):
            return Identity(model.id, ranks=MetricsPage(page.decode()).ranks)
    return None


VLLM = Engine("vllm", VllmAdapter, _identify, RESERVED, transfers_kv=True, runtime=VllmRuntime())
