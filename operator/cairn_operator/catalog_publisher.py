"""Publishing the catalog: it joins all resources' entries, and tracks which ModelDeployment holds each served name."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from cairn_crds.status import CanaryStatus, SideStatus
from cairn_operator.kube import ApiError
from cairn_operator.lease import LEASE_S
from cairn_operator.name_owners import NameOwners
from cairn_prompt.policy import Policy
from cairn_store.canaries import Tally, read_tally
from cairn_store.catalog import (
    Catalog,
    Deployment,
    TeamEntry,
    WorkerEntry,
    confirm_catalog,
    publish_catalog,
    read_catalog,
)
from cairn_store.connection import Connection, StoreUnavailable, UnsuitableRedis
from cairn_store.findings import Findings, read_findings
from cairn_store.templates import read_template, template_key

log = logging.getLogger(__name__)

API_TIMEOUT_S = LEASE_S - 4
"""Once the Lease has not been renewed for this long, nothing is changed or published."""

# Every router reads all the chatTemplateKwargs twice a second. Small ones are bounded by a namespace's names.
_MAX_NAMESPACE_KWARGS_BYTES, _SMALL_KWARGS_BYTES = 2**20, 512

COMPARE_S = 15

_CHECK_S = 1
# Routers read the catalog twice a second, and then probe its new workers.
_UPTAKE_S = 1
_DEPOSED = "this operator has not held the Lease throughout, so what it observed may be stale"
_NO_ANSWER = "Redis does not answer, or takes no writes."


def _side(revision: str, tally: Tally) -> SideStatus:
    answered = tally.requests - tally.errors
    mean_ms = round(1000 * tally.first_token_s / answered) if answered else None
    return SideStatus(revision=revision, requests=tally.requests, errors=tally.errors, mean_first_token_ms=mean_ms)


def _charged_bytes(template_kwargs: object) -> int:
    size = len(msgspec.json.encode(template_kwargs))
    return size if size > _SMALL_KWARGS_BYTES else 0


def _with_workers(entry: Deployment, workers: tuple[WorkerEntry, ...]) -> Deployment:
    expected = any(worker.role == "decode" and worker.state == "serving" for worker in workers)
    return replace(entry, workers=workers, expects_workers=expected)


class NoRoom(Exception):
    pass


class ObjectKey(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, resource: Mapping[str, Any]) -> "ObjectKey":
        return cls(resource["metadata"]["namespace"], resource["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class CatalogPublisher:
    def __init__(self, connection: Connection, owners: NameOwners) -> None:
        self._connection, self._owners = connection, owners
        self._names: dict[ObjectKey, Sequence[str]] = {}
        self._entries: dict[ObjectKey, Deployment] = {}
        self._kwargs_bytes: dict[ObjectKey, int] = {}
        self._teams: tuple[TeamEntry, ...] | None = None
        # A catalog that lacked any of these would take a running model off the routers, and one without the Teams
        # would have good keys refused.
        self._awaited: set[ObjectKey] = set()
        self._to_carry_over: set[ObjectKey] = set()
        self._workers_seen: dict[ObjectKey, tuple[WorkerEntry, ...]] = {}
        """For entries that are still to be carried over, whose stored addresses may be old."""
        self._complete = asyncio.Event()
        self._writing = asyncio.Lock()
        self._writes_begun = self._last_write_ended = 0
        self._checked = self._written = self._unsuitable = False
        self.resynced_at = self.renewed_at = -math.inf
        self.redis_error = _NO_ANSWER
        """Why the catalog is not published, while it is not."""

    @property
    def leads(self) -> bool:
        return time.monotonic() < self.renewed_at + API_TIMEOUT_S

    @property
    def published(self) -> bool:
        return self._written and self.leads

    @property
    def catalog(self) -> Catalog | None:
        """For a router that finds none confirmed."""
        if not (self.leads and self._complete.is_set()) or self._unsuitable:
            return None
        unknown = (name for key in self._to_carry_over - self._entries.keys() for name in self._held_names(key))
        return replace(self._joined(), unknown=tuple(unknown))

    def step_down(self) -> None:
        self.renewed_at = -math.inf

    def start_over(self, names: Mapping[ObjectKey, Sequence[str]]) -> None:
        """`names` has every ModelDeployment, with the names that its status says it holds."""
        self._names, self._awaited, self._teams, self._written = dict(names), set(names), None, False
        self._entries = {key: entry for key, entry in self._entries.items() if key in names}
        self.resynced_at = time.monotonic()
        self._complete.set()
        self._complete = asyncio.Event()

    def holders(self, name: str) -> list[ObjectKey]:
        return [key for key, names in self._names.items() if name in names]

    def taken(self, key: ObjectKey, wanted: Iterable[str]) -> dict[str, str | None]:
        """The names that this resource may not have, and who has each. In a namespace, a name stays with its holder."""
        taken: dict[str, str | None] = {}
        for name in wanted:
            holders = [holder for holder in self.holders(name) if holder.namespace == key.namespace]
            if (owner := self._owners.by_name.get(name)) != key.namespace:
                taken[name] = owner and f"the namespace {owner}"
            elif holders and key not in holders:
                taken[name] = f"the ModelDeployment {holders[0]}"
        return taken

    def reserve_room(self, key: ObjectKey, template_kwargs: object) -> None:
        """Raises `NoRoom` if they would take its namespace over its share of the catalog."""
        if (size := _charged_bytes(template_kwargs)) <= self._kwargs_bytes.get(key, 0):
            return  # Only `put` gives room back: until then, the entry has what it had.
        others = sum(n for other, n in self._kwargs_bytes.items() if other != key and other.namespace == key.namespace)
        if others + size > _MAX_NAMESPACE_KWARGS_BYTES:
            cause = "those of this namespace would be over 1 MiB in all; put long text in model.chatTemplate"
            raise NoRoom(f"spec.model.chatTemplateKwargs: {cause}")
        self._kwargs_bytes[key] = size

    def token(self, key: ObjectKey) -> str | None:
        return self._entries[key].token if key in self._entries else None

    def carry_over(self, key: ObjectKey) -> None:
        """Keeps the entry that an earlier run published, for a resource that cannot be planned."""
        if key in self._awaited:
            self._to_carry_over.add(key)
            self._stop_awaiting(key)

    async def put(self, key: ObjectKey, entry: Deployment | None) -> bool:
        """Takes the entry's names before it waits for anything. True once the routers have had time to see it."""
        changed = entry != self._entries.get(key)
        if entry:
            self._entries[key], self._names[key] = entry, entry.names
            self._kwargs_bytes[key] = _charged_bytes(entry.rules.template_kwargs)
        else:
            self._kwargs_bytes.pop(key, None)
            self._entries.pop(key, None)
            self._names.pop(key, None)
        self._to_carry_over.discard(key)
        self._workers_seen.pop(key, None)
        self._stop_awaiting(key)
        return await self._tell_routers(changed)

    async def put_workers(self, key: ObjectKey, workers: tuple[WorkerEntry, ...]) -> None:
        """Replaces only the workers of an entry, for a resource whose spec cannot be read."""
        self._workers_seen[key] = workers
        self.carry_over(key)
        await self._publish()
        if entry := self._entries.get(key):
            await self.put(key, _with_workers(entry, workers))

    async def put_teams(self, entries: Iterable[TeamEntry]) -> bool:
        """True once the routers have had time to see them."""
        before, self._teams = self._teams, tuple(sorted(entries, key=lambda entry: entry.name))
        self._stop_awaiting(None)
        return await self._tell_routers(self._teams != before)

    async def known_teams(self) -> tuple[TeamEntry, ...]:
        """As routers were last told, by this leader or the one before."""
        if self._teams is not None:
            return self._teams
        try:
            stored, _ = await read_catalog(self._connection)
        except StoreUnavailable as error:
            raise ApiError(None, _NO_ANSWER) from error
        if stored is None:  # Routers may still know them, and would lose them to a catalog with none.
            raise ApiError(None, "a team's Secret cannot be read, and Redis has no catalog to take its keys from")
        return stored.teams

    async def policy(self, entry: Deployment | None, revision: str) -> Policy | None:
        """None until a router has probed the revision."""
        with suppress(StoreUnavailable):
            if entry and (probed := await read_template(self._connection, template_key(entry, revision))):
                return Policy(entry.rules, probed.template)
        return None

    async def findings(self, entry: Deployment | None, revision: str) -> Findings:
        with suppress(StoreUnavailable):
            if entry:
                return await read_findings(self._connection, entry.id, revision)
        return Findings()

    async def compare(self, entry: Deployment | None, before: CanaryStatus | None) -> CanaryStatus | None:
        """A change of status causes another pass, so under traffic the counts are not read at each."""
        if not (entry and (canary := entry.canary)):
            return None
        sides, now = (canary.stable, canary.revision), datetime.now(UTC).replace(microsecond=0)
        before = before if before and (before.stable.revision, before.canary.revision) == sides else None
        if before and (now - datetime.fromisoformat(before.time)).total_seconds() < COMPARE_S:
            return before
        with suppress(StoreUnavailable):
            stable, new = [_side(one, await read_tally(self._connection, entry, canary, one)) for one in sides]
            return CanaryStatus(stable=stable, canary=new, time=now.isoformat())
        return before

    async def keep_published(self) -> None:
        """Redis keeps nothing across a restart, and may lose the last write in a failover."""
        while True:
            with suppress(ApiError):
                await self._publish()
            await asyncio.sleep(_CHECK_S)

    def _stop_awaiting(self, key: ObjectKey | None) -> None:
        self._awaited -= {key}
        if not self._awaited and self._teams is not None:
            self._complete.set()

    async def _tell_routers(self, changed: bool) -> bool:
        published = await self._publish()
        await asyncio.sleep(_UPTAKE_S if published and changed else 0)
        if not self.leads:  # The caller is about to change what it has observed.
            raise ApiError(None, _DEPOSED)
        return published

    async def _publish(self) -> bool:
        """All who wait share the next write, so that one namespace's passes cannot queue up before another's."""
        complete = self._complete
        await complete.wait()
        begun = self._writes_begun
        async with self._writing:
            if self._last_write_ended <= begun or complete is not self._complete:
                self._writes_begun += 1
                await self._write(complete)
                self._last_write_ended = self._writes_begun
            return self._written

    async def _write(self, complete: asyncio.Event) -> None:
        try:
            # Redis is not checked at the very start: the chart's waits for the password that the operator makes.
            if not self._checked:
                await self._connection.check()
                self._checked, self._unsuitable = True, False
            stored, _ = await read_catalog(self._connection)
            if not self.leads or complete is not self._complete:
                raise ApiError(None, _DEPOSED)
            self._take_from(stored or Catalog(()))
            if stored != (catalog := self._joined()):
                await publish_catalog(self._connection, catalog)
            await confirm_catalog(self._connection)
        except UnsuitableRedis as error:
            if self.redis_error != str(error):
                log.error("no catalog is published. %s", error)
            self._written, self._unsuitable, self.redis_error = False, True, str(error)
        except StoreUnavailable:
            self._written, self.redis_error = False, _NO_ANSWER
        else:
            self._written = True

    def _joined(self) -> Catalog:
        return Catalog(tuple(self._owned_entries()), self._teams or ())

    def _take_from(self, stored: Catalog) -> None:
        while self._to_carry_over:
            key = self._to_carry_over.pop()
            held, seen = self._held_names(key), self._workers_seen.pop(key, None)
            for entry in stored.deployments:
                if entry.model in held:
                    with suppress(NoRoom):
                        self.reserve_room(key, entry.rules.template_kwargs)
                        self._entries[key] = entry if seen is None else _with_workers(entry, seen)

    def _held_names(self, key: ObjectKey) -> list[str]:
        """The entry of a name that has moved holds another namespace's token."""
        return [name for name in self._names.get(key, ()) if self._owners.by_name.get(name) == key.namespace]

    def _owned_entries(self) -> Iterator[Deployment]:
        """A namespace loses a name at once, even if its resource cannot be planned. No name is there twice."""
        free = dict(self._owners.by_name)
        for key, entry in sorted(self._entries.items()):
            if names := [name for name in (entry.model, *entry.aliases) if free.get(name) == key.namespace]:
                adapters = tuple(lora for lora in entry.adapters if free.get(lora.name) == key.namespace)
                yield (owned := replace(entry, model=names[0], aliases=tuple(names[1:]), adapters=adapters))
                for name in owned.names:
                    del free[name]
