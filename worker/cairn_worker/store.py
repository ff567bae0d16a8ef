"""A worker's bounded store of snapshots."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cairn_worker.snapshot import Snapshot

_SUFFIX = ".snapshot"


class SnapshotStore:
    def __init__(
        self, folder: Path, capacity_bytes: int, ttl_s: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._folder, self._capacity_bytes, self._ttl_s, self._clock = folder, capacity_bytes, ttl_s, clock
        self._used_at: dict[Snapshot, float] = {}
        self._newest: dict[tuple[str, str], Snapshot] = {}
        self._needed: list[tuple[str, bytes]] = []
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier run's files have lost their teams and checksums.
        for leftover in folder.glob("*" + _SUFFIX):
            leftover.unlink()

    @property
    def stored_bytes(self) -> int:
        return sum(snapshot.size_bytes for snapshot in self._used_at)

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """A path to write a snapshot to. It is removed unless the snapshot has been added by the end."""
        path = self._folder / (uuid.uuid4().hex + _SUFFIX)
        try:
            yield path
        finally:
            if not any(snapshot.path == path for snapshot in self._used_at):
                path.unlink(missing_ok=True)

    def longest(self, team: str, packed: bytes) -> Snapshot | None:
        return max((s for s in self._used_at if s.serves(team, packed)), key=len, default=None)

    def add(self, snapshot: Snapshot, conversation: str) -> Snapshot:
        """Returns the snapshot that stands for these tokens, which is the earlier one if there are two."""
        known = self.longest(snapshot.team, snapshot.packed)
        if known is not None and len(known) == len(snapshot):
            known.anchor |= snapshot.anchor
            snapshot = known
        self.use(snapshot, conversation)
        self.evict()
        return snapshot

    def use(self, snapshot: Snapshot, conversation: str) -> None:
        """Make this the conversation's newest, and keep the anchors beneath it from going stale."""
        anchors = [s for s in self._used_at if s.anchor and s.serves(snapshot.team, snapshot.packed)]
        for used in [*anchors, snapshot]:
            self._used_at[used] = self._clock()
        self._newest[snapshot.team, conversation] = snapshot

    @contextmanager
    def needing(self, team: str, packed: bytes) -> Iterator[None]:
        """Spare the longest snapshot of a prompt that is being served, even in a store too small for it."""
        self._needed.append((team, packed))
        try:
            yield
        finally:
            self._needed.remove((team, packed))
            self.evict()

    def remove(self, snapshot: Snapshot) -> None:
        self._used_at.pop(snapshot, None)
        self._newest = {key: newest for key, newest in self._newest.items() if newest is not snapshot}
        snapshot.path.unlink(missing_ok=True)

    def evict(self) -> None:
        """Drop what has expired, then the rest from the least to the most valuable, until the store fits."""
        stale_before = self._clock() - self._ttl_s
        excess_bytes = self.stored_bytes - self._capacity_bytes
        expired = [snapshot for snapshot, used_at in self._used_at.items() if used_at < stale_before]
        if excess_bytes <= 0 and not expired:
            return
        spared = {self.longest(team, packed) for team, packed in self._needed}
        for snapshot in self._by_value(stale_before):
            if snapshot not in spared and (excess_bytes > 0 or self._used_at[snapshot] < stale_before):
                excess_bytes -= snapshot.size_bytes
                self.remove(snapshot)

    def _by_value(self, stale_before: float) -> list[Snapshot]:
        newest = set(self._newest.values())

        def value(snapshot: Snapshot) -> tuple[bool, bool, bool, float]:
            used_at = self._used_at[snapshot]
            return used_at >= stale_before, snapshot in newest, snapshot.anchor, used_at

        return sorted(self._used_at, key=value)
