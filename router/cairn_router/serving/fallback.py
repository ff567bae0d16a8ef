"""The model that answers in place of one with no worker."""

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError
from cairn_store.catalog import Deployment


async def find_fallback(fleet: Fleet, turn: Turn) -> Deployment | None:
    """None if the model can answer for itself, or the fallback cannot answer this team. An adapter has no fallback."""
    deployment = turn.deployment
    if not deployment.fallback or turn.lora or turn.pinned or await fleet.home_pool(deployment, None):
        return None
    with suppress(ApiError):
        other = fleet.deployment(deployment.fallback, turn.team)
        if other.task == deployment.task and await fleet.home_pool(other, None):
            # No more is stored of the request than its own model would have stored.
            rules = dataclasses.replace(other.rules, restore=other.rules.restore and deployment.rules.restore)
            return replace(other, rules=rules, ttl_s=min(other.ttl_s, deployment.ttl_s))
    return None
