"""All resources together: which ModelDeployment holds each served name, and the catalog that they make."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cairn_prompt.policy import Policy
from cairn_store.catalog import Catalog, Deployment, TeamEntry, publish_catalog, read_catalog
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.templates import read_template, template_key
from cairn_store.transfers import has_slow_transfers

_CHECK_S = 1
# Routers read the catalog twice a second, and then probe its new workers.
_UPTAKE_S = 1


class Key(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, resource: Mapping[str, Any]) -> "Key":
        return cls(resource["metadata"]["namespace"], resource["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Directory:
    def __init__(self, connection: Connection, names: Mapping[Key, Sequence[str]]) -> None:
        """`names` has every ModelDeployment, with the names that its status says it holds."""
        self._connection = connection
        self._names = dict(names)
        self._entries: dict[Key, Deployment] = {}
        self._teams: tuple[TeamEntry, ...] | None = None
        # A catalog that lacked any of these would take a running model off the routers, and one without the Teams
        # would have good keys refused.
        self._awaited = set(names)
        self._complete = asyncio.Event()
        self._writing = asyncio.Lock()
        self.published = False

    def taken(self, key: Key, wanted: Sequence[str]) -> dict[str, str]:
        """A name stays with whoever has it."""
        own = self._names.get(key, ())
        holders = {name: str(other) for other, names in self._names.items() for name in names if name not in own}
        return {name: holders[name] for name in wanted if name in holders}

    def token(self, key: Key) -> str | None:
        return self._entries[key].token if key in self._entries else None

    async def carry_over(self, key: Key) -> None:
        """For a resource that cannot be planned: what an earlier run published of it stands."""
        if key in self._awaited:
            with suppress(StoreUnavailable):
                catalog = await read_catalog(self._connection) or Catalog(())
                self._entries.update((key, entry) for entry in catalog.deployments if entry.model in self._names[key])
            self._stop_awaiting(key)

    async def put(self, key: Key, entry: Deployment | None) -> bool:
        """Takes the entry's names before it waits for anything. True once the routers have had time to see it."""
        changed = entry != self._entries.get(key)
        if entry:
            self._entries[key], self._names[key] = entry, (entry.model, *entry.aliases)
        else:
            self._entries.pop(key, None)
            self._names.pop(key, None)
        self._stop_awaiting(key)
        return await self._tell_routers(changed)

    async def put_teams(self, entries: Iterable[TeamEntry]) -> bool:
        """True once the routers have had time to see them."""
        before, self._teams = self._teams, tuple(sorted(entries, key=lambda entry: entry.name))
        self._stop_awaiting(None)
        return await self._tell_routers(self._teams != before)

    async def policy(self, entry: Deployment | None, revision: str) -> Policy | None:
        """None until a router has probed the revision."""
        with suppress(StoreUnavailable):
            if entry and (probed := await read_template(self._connection, template_key(entry, revision))):
                return Policy(entry.rules, probed.template)
        return None

    async def slow_transfers(self, entry: Deployment | None, revision: str) -> bool:
        with suppress(StoreUnavailable):
            return entry is not None and await has_slow_transfers(self._connection, entry.model, revision)
        return False

    async def keep_published(self) -> None:
        """Redis keeps nothing across a restart."""
        while True:
            await self._publish()
            await asyncio.sleep(_CHECK_S)

    def _stop_awaiting(self, key: Key | None) -> None:
        self._awaited -= {key}
        if not self._awaited and self._teams is not None:
            self._complete.set()

    async def _tell_routers(self, changed: bool) -> bool:
        published = await self._publish()
        await asyncio.sleep(_UPTAKE_S if published and changed else 0)
        return published

    async def _publish(self) -> bool:
        await self._complete.wait()
        async with self._writing:
            catalog = Catalog(tuple(entry for _, entry in sorted(self._entries.items())), self._teams or ())
            try:
                if await read_catalog(self._connection) != catalog:
                    await publish_catalog(self._connection, catalog)
            except StoreUnavailable:
                self.published = False
            else:
                self.published = True
            return self.published
