"""The few workers that a turn is weighed on, so that placing it costs the same in a fleet of any size."""

from collections import deque
from collections.abc import Collection
from heapq import nsmallest
from itertools import islice

from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.worker import Worker
from cairn_store.catalog import Deployment, Duty

LENGTH = 16
# In a busy hour all of those may have a queue. So the least busy of many more join them, which is cheap to tell.
_SCANNED, _LEAST_BUSY = 128, 2


class Shortlist:
    """Of one pool. In a large one, each draw goes on from where the last ended."""

    def __init__(self, members: list[Worker]) -> None:
        self._members, self._ring = set(members), deque(sorted(members, key=lambda worker: worker.name))

    @property
    def offers_any(self) -> bool:
        return any(worker.in_service for worker in self._ring)

    def offers(self, worker: Worker, without: Collection[Worker] = ()) -> bool:
        return worker in self._members and worker.in_service and worker not in without

    def draw(self, without: Collection[Worker] = (), holder: Worker | None = None) -> list[Worker]:
        able = (one for one in self._ring if one.in_service and one not in without)
        drawn = list(islice(able, LENGTH))
        if all(worker.load.queued_tokens for worker in drawn):
            drawn += nsmallest(_LEAST_BUSY, islice(able, _SCANNED), key=lambda worker: worker.load.queued_tokens)
        if len(self._ring) > LENGTH:
            self._ring.rotate(-LENGTH)
        return [*drawn, holder] if holder and holder not in drawn and self.offers(holder, without) else drawn


class Shortlists:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._catalog = fleet, fleet.catalog
        self._pools: dict[tuple[str, str, Duty, str | None], Shortlist] = {}

    def of(self, deployment: Deployment, duty: Duty, revision: str | None) -> Shortlist:
        if self._catalog is not self._fleet.catalog:
            self._catalog, self._pools = self._fleet.catalog, {}
        pool = (deployment.token, deployment.model, duty, revision)
        if pool not in self._pools:
            # The turn may have come before this catalog, so the list that is cached is made from the catalog's entry.
            current = (one for one in self._fleet.deployments if (one.token, one.model) == pool[:2])
            self._pools[pool] = Shortlist(self._fleet.members(next(current, deployment), duty, revision))
        return self._pools[pool]
