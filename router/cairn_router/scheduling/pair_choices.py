"""A bound on the connections that a team opens by asking pairs for several choices. Each choice takes two."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cairn_router.protocol.errors import over_limit
from cairn_store.catalog import TeamEntry

MAX_CHOICES = 2048


class PairChoices:
    def __init__(self) -> None:
        self._running: Counter[str] = Counter()

    @contextmanager
    def running(self, team: TeamEntry, choices: int) -> Iterator[None]:
        """The limit on clients' connections already allows for a request's first choice."""
        further = choices - 1
        if self._running[team.caller] + further > MAX_CHOICES:
            raise over_limit(f"The team {team.name} has too many choices under way.", "bodies", 1)
        self._running[team.caller] += further
        try:
            yield
        finally:
            self._running[team.caller] -= further
