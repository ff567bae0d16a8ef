"""The Lease that says which operator leads.

The Kubernetes client's own election blocks a thread, has no timeouts, and never hands the Lease back.
"""

import socket
import time
import uuid
from datetime import UTC, datetime

from cairn_operator.kube import Kube
from cairn_operator.naming import MANAGED, Object

LEASE_S = 15
"""After this long with no renewal, another operator may take it. Its holder must have stopped acting by then."""


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube, self._namespace, self._name = kube, namespace, name
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._seen: Object = {}
        self._seen_at = 0.0

    async def take(self) -> bool:
        """Takes or renews it. False if another operator has it."""
        lease = await self._kube.get("Lease", self._namespace, self._name)
        spec = lease.get("spec", {}) if lease else {}
        if lease is None and self._is_anothers(self._seen):
            spec = self._seen  # It was deleted, and its holder still acts.
        if spec != self._seen:  # Timed on this process's clock, since the holder's may differ.
            self._seen, self._seen_at = spec, time.monotonic()
        if self._is_anothers(spec) and time.monotonic() < self._seen_at + LEASE_S:
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        taken = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_S, "renewTime": now}
        metadata = {"name": self._name, "namespace": self._namespace, "labels": MANAGED}
        new = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        return await self._kube.write_unless_changed((lease or new) | {"spec": taken})

    async def release(self) -> None:
        """So that another need not wait for it to lapse."""
        lease = await self._kube.get("Lease", self._namespace, self._name)
        if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
            await self._kube.write_unless_changed(lease | {"spec": {}})

    def _is_anothers(self, spec: Object) -> bool:
        return spec.get("holderIdentity") not in (None, "", self._identity)
