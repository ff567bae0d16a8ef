"""Telling the operator how many workers each autoscaled model needs."""

import asyncio
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from cairn_router.conversation.recent import RecentTurns
from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling import room
from cairn_router.scheduling.admission import Admission
from cairn_router.scheduling.standby import Standby
from cairn_store.catalog import Deployment
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.demand import SHARE_S, Demand, publish_demand
from cairn_store.holds import Holds

# Longer than the operator takes between two looks.
_JUST_ASKED_S = 6
# Chosen in `cairn bench autoscaling`, on the first half of the Mooncake trace.
_BUSY_WEIGHT, _CATCH_UP_S = 0.85, 600


class DemandReporter:
    def __init__(
        self, fleet: Fleet, admission: Admission, standby: Standby, recent: RecentTurns, connection: Connection
    ) -> None:
        self._fleet, self._admission, self._standby, self._recent = fleet, admission, standby, recent
        self._connection, self._router = connection, uuid.uuid4().hex

    async def run(self) -> None:
        while True:
            autoscaled = [deployment for deployment in self._fleet.deployments if deployment.autoscaled]
            live_tokens = self._live_tokens() if autoscaled else {}
            for deployment in autoscaled:
                with suppress(StoreUnavailable):
                    demand = await self._of(deployment, live_tokens.get(deployment.model, {}))
                    await publish_demand(self._connection, deployment.id, self._router, demand)
            await asyncio.sleep(SHARE_S)

    def _live_tokens(self) -> dict[str, dict[str, int]]:
        """By model and worker."""
        tokens = defaultdict[str, dict[str, int]](Counter)
        for completed in self._recent.live():
            tokens[completed.turn.deployment.model][completed.worker.name] += completed.conversation.tokens
        return tokens

    async def _of(self, deployment: Deployment, live_tokens: dict[str, int]) -> Demand:
        model = deployment.model
        workers = list(filter(None, (self._fleet.worker(entry.name) for entry in deployment.workers)))
        needs = await needs_of(workers, Holds(self._connection), self._admission.wanted_tokens(model), time.time())
        just_asked = time.monotonic() < self._fleet.asked_at.get(model, -_JUST_ASKED_S) + _JUST_ASKED_S
        in_use = just_asked or bool(self._standby.held[model]) or any(worker.load.active for worker in workers)
        return replace(needs, in_use=in_use, live_tokens=live_tokens)


async def needs_of(workers: Sequence[Worker], holds: Holds, waiting_tokens: int, now: float) -> Demand:
    """Of one model's pools. `waiting_tokens` is the room that this router's turns wait for."""
    own, shared = defaultdict[str, float](float), defaultdict[str, float](float)
    for worker in workers:
        own[worker.entry.role] += _share_of_requests(worker)
        shared[worker.entry.role] += worker.status.used_share
    if homes := [one for one in workers if one.entry.duty == "home" and one.status.cache_tokens]:
        role, capacity = homes[0].entry.role, room.ADMIT * (homes[0].status.cache_tokens or 1)
        shared[role] += sum(map(room.used_tokens, await holds.exchange(now, [home.name for home in homes]))) / capacity
        own[role] += waiting_tokens / capacity
        if all(worker.entry.role == "decode" for worker in workers):
            # They compute their own prompts, and may run out of time for those long before they run out of memory.
            shared[role] = max(shared[role], sum(map(_share_of_prompts, homes)))
    return Demand(own=own, shared=shared)


def _share_of_requests(worker: Worker) -> float:
    """How far this router's requests fill it, but for the memory that they take."""
    entry, slots = worker.entry, worker.status.slots
    if entry.role == "prefill" or entry.task != "generate":
        return worker.load.waiting_prompts
    return (worker.concurrency.taken + worker.concurrency.waiting) / slots if slots else 0


def _share_of_prompts(worker: Worker) -> float:
    """Of its time. That stops at all of it, so its queue tells how far beyond that the need goes."""
    load = worker.load
    return _BUSY_WEIGHT * load.busy_share + load.backlog_tokens / load.prefill_tokens_per_s.value / _CATCH_UP_S
