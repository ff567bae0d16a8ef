"""A bound on the requests that one team can make a router hold, from their upload until their answers are read."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import over_limit
from cairn_store.catalog import ADMIN, TeamEntry

BASE_BYTES, BYTES_PER_WORKER = 128 * 2**20, 64 * 2**20
# What an open request takes beside its head and body. It bounds their number too.
_REQUEST_BYTES = 32 * 2**10


@dataclass
class HeldBytes:
    """One request's. Leaving its context gives them back."""

    team: TeamEntry
    limit: int
    by_caller: Counter[str]
    fixed_bytes: int
    _own: int = 0
    _is_open: bool = True

    def __enter__(self) -> Self:
        self.reserve(self.fixed_bytes)
        return self

    def __exit__(self, *_: object) -> None:
        self.add(-self._own)
        self._is_open = False

    def reserve(self, size: int) -> None:
        if self.by_caller[self.team.caller] + size > self.limit and self.team is not ADMIN:
            cause = f"The team {self.team.name} has {self.limit // 2**20} MiB of requests under way."
            raise over_limit(cause, "bodies", 1)
        self.add(size)

    def reserve_in_all(self, size: int) -> None:
        """For a form of the body that takes the place of those before it."""
        self.reserve(max(0, self.fixed_bytes + size - self._own))

    def add(self, size: int) -> None:
        """For an answer that is made. Only the team's other requests can be refused for it."""
        if self._is_open:
            self._own += size
            self.by_caller[self.team.caller] += size


class BodyBudget:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._held: Counter[str] = Counter()

    def request_of(self, team: TeamEntry, head_bytes: int = 0) -> HeldBytes:
        workers = sum(len(one.workers) for one in self._fleet.deployments if team.may_use(one))
        return HeldBytes(team, BASE_BYTES + workers * BYTES_PER_WORKER, self._held, _REQUEST_BYTES + head_bytes)
