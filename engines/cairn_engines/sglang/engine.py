"""SGLang, as the rest of Cairn sees it."""

import logging
from contextlib import suppress

from cairn_engines.client import Client, ServerError
from cairn_engines.interface import Engine, Identity
from cairn_engines.models import ListedModel
from cairn_engines.releases import release_of
from cairn_engines.sglang.adapter import SglangAdapter
from cairn_engines.sglang.fields import RESERVED
from cairn_engines.sglang.runtime import SglangRuntime
from cairn_engines.sglang.server import read_settings
from cairn_engines.sglang.state import SUPPORTED, Settings

log = logging.getLogger(__name__)


async def _identify(client: Client, model: ListedModel) -> Identity | None:
    if model.owned_by != "sglang":
        return None
    settings = Settings()
    with suppress(ServerError):  # Another router in front of SGLang passes the list on, but not this.
        settings = await read_settings(client)
    if not settings.max_req_len or (release_of(settings.version) or SUPPORTED.oldest) < SUPPORTED.oldest:
        log.warning("%s counts as any OpenAI server, as it is no SGLang of 1.0 or later", client.url)
        return None
    mode = settings.disaggregation_mode
    return Identity(model.id, ranks=settings.ranks, half=None if mode == "null" else mode)


SGLANG = Engine("sglang", SglangAdapter, _identify, RESERVED, runtime=SglangRuntime())
