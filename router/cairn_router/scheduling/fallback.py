"""The model that answers in place of one with no worker."""

from contextlib import suppress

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
            return other.storing_no_more_than(deployment)
    return None
