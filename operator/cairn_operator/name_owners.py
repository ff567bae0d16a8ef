"""Which namespace owns each served name. The record is a ServedName, so it outlasts the ModelDeployment."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from cairn_crds.resource import GROUP, VERSION
from cairn_operator.kube import Kube
from cairn_operator.naming import MANAGED, MAX_NAMES, Object

log = logging.getLogger(__name__)

# A watch can miss a deletion.
_MAX_AGE_S = 5


class NameOwners:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._claiming = asyncio.Lock()
        self._fresh_until = 0.0
        self.by_name: dict[str, str] = {}

    def invalidate(self) -> None:
        self._fresh_until = 0

    async def claim(self, namespace: str, names: Sequence[str]) -> None:
        """Gives the namespace each of the names that has no owner, as far as MAX_NAMES allows."""
        async with self._claiming:
            if self._claimable(namespace, names) or time.monotonic() > self._fresh_until:
                await self._read()
        for name in self._claimable(namespace, names):
            async with self._claiming:  # For one name at a time, since every namespace's passes need it.
                if self._claimable(namespace, [name]):
                    log.info("the name %r now belongs to the namespace %s", name, namespace)
                    await self._kube.create(_served_name(name, namespace))
                    self.by_name[name] = namespace

    def _claimable(self, namespace: str, names: Iterable[str]) -> list[str]:
        room = max(0, MAX_NAMES - Counter(self.by_name.values())[namespace])
        return [name for name in dict.fromkeys(names) if name not in self.by_name][:room]

    async def _read(self) -> None:
        # Set first, so that a change during the call still invalidates its answer.
        self._fresh_until = time.monotonic() + _MAX_AGE_S
        records = sorted(await self._kube.list("ServedName"), key=_precedence)
        self.by_name = {record["spec"]["name"]: record["spec"]["namespace"] for record in records}


def _precedence(record: Object) -> tuple[bool, str, str]:
    """Of two records for one name, one that an admin made wins over the operator's, and then the newer wins."""
    metadata = record["metadata"]
    return not MANAGED.items() <= metadata.get("labels", {}).items(), metadata["creationTimestamp"], metadata["name"]


def _served_name(name: str, namespace: str) -> Object:
    stem = "-".join(re.findall("[a-z0-9]+", name.lower()[:40])) or "name"
    return {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": "ServedName",
        "metadata": {"generateName": f"{stem}-", "labels": MANAGED},
        "spec": {"name": name, "namespace": namespace},
    }
