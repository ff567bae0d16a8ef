"""How many tokens a request's prompt has, without computing it."""

import random

from cairn_engines.client import FAILURES
from cairn_router.conversation.matching import BYTES_PER_TOKEN
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet, none_ready
from cairn_router.protocol.errors import raise_if_client_error, unavailable

_LONG_TEXT_BYTES = 2**20


async def count_tokens(fleet: Fleet, turn: Turn) -> int:
    """For an engine that cannot render, it is an estimate."""
    pool = await fleet.home_pool(turn.deployment, turn.revision)
    cause = none_ready(turn.deployment)
    for worker in random.sample(pool, len(pool)):
        try:
            tokens = await worker.count_tokens(turn.deployment, turn.body)
            return turn.chain.tip.size // BYTES_PER_TOKEN + 1 if tokens is None else tokens
        except FAILURES as error:
            raise_if_client_error(error)
            cause = f"The worker {worker.name} failed to count the tokens."
            # A long text may be why, and would then hold up each worker in turn.
            if isinstance(error, TimeoutError) and turn.chain.tip.size > _LONG_TEXT_BYTES:
                break
    raise unavailable(cause)
