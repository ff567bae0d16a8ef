"""A bound on the request bodies that one team can make a router hold, from their upload to the end of their replies."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import over_limit
from cairn_router.protocol.validation import ReserveBytes
from cairn_store.catalog import ADMIN, TeamEntry

BASE_BYTES, BYTES_PER_WORKER = 128 * 2**20, 64 * 2**20
# What an open request takes beside its body. It bounds their number too.
_REQUEST_BYTES = 32 * 2**10


class BodyBudget:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._held: Counter[tuple[str, ...]] = Counter()

    @contextmanager
    def request_of(self, team: TeamEntry) -> Iterator[ReserveBytes]:
        workers = sum(len(one.workers) for one in self._fleet.deployments if team.may_use(one))
        caller, limit, own = team.caller, BASE_BYTES + workers * BYTES_PER_WORKER, 0

        def reserve(size: int) -> None:
            nonlocal own
            own += size
            self._held[caller] += size
            if self._held[caller] > limit and team is not ADMIN:
                raise over_limit(f"The team {team.name} has {limit // 2**20} MiB of requests under way.", "bodies", 1)

        try:
            reserve(_REQUEST_BYTES)
            yield reserve
        finally:
            self._held[caller] -= own
