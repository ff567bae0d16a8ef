"""Holding a request to its team's quotas. Requests are charged at the start, and tokens at the end."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from cairn_router.conversation.turn import Turn
from cairn_router.protocol.errors import ApiError, over_limit
from cairn_store.catalog import Limits
from cairn_store.quotas import LEASE_S, Quotas

_NO_LIMITS = Limits()


@asynccontextmanager
async def admit(quotas: Quotas, turn: Turn, usage: Callable[[], tuple[int, int]]) -> AsyncIterator[None]:
    """`usage` gives the uncached input tokens and the output tokens. Each reply asked for counts as a request."""
    team = turn.team
    if team.limits == _NO_LIMITS:
        yield
        return
    limits = msgspec.to_builtins(team.limits)
    for name in ("requestsPerMinute", "concurrentRequests"):
        if turn.choices > (limits[name] or turn.choices):
            cause = f"The request asks for {turn.choices} replies (`n` for each prompt), and each counts as a request."
            raise ApiError(400, f"{cause} The team {team.name} has the limit {name}, of {limits[name]}.")

    # A client may leave while Redis is granting its lease, so the answer is awaited even then.
    beginning = asyncio.create_task(quotas.begin(team, turn.id, turn.choices))

    async def renew() -> None:
        while team.limits.concurrent_requests:
            await asyncio.sleep(LEASE_S / 3)
            await quotas.renew(team, turn.id)

    async def charge_tokens() -> None:
        if await beginning is None:
            await quotas.end(team, turn.id, *usage())

    renewing = asyncio.create_task(renew())
    try:
        if refusal := await asyncio.shield(beginning):
            cause = f"The team {team.name} has reached its limit {refusal.limit}, of {limits[refusal.limit]}."
            if refusal.limit == "tokensPerMonth":
                cause += " It starts afresh on the first of the month, in UTC."
            raise over_limit(cause, *refusal)
        yield
    finally:
        renewing.cancel()
        await asyncio.shield(charge_tokens())
