"""Any OpenAI server, as the rest of Cairn sees it."""

from cairn_engines.client import Client
from cairn_engines.interface import Engine, Identity
from cairn_engines.models import ListedModel
from cairn_engines.openai.adapter import OpenAiAdapter


async def _identify(client: Client, model: ListedModel) -> Identity | None:
    return Identity(model.id) if model.id else None


OPENAI = Engine("openai", lambda target: OpenAiAdapter(target.client()), _identify)
