"""Whether this operator leads. One that does not, or is cut off from the API server, changes and publishes nothing."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from cairn_operator.catalog_publisher import API_TIMEOUT_S, CatalogPublisher, ObjectKey
from cairn_operator.kube import ApiError, Kube
from cairn_operator.lease import Lease
from cairn_operator.name_owners import NameOwners
from cairn_operator.secret_values import InstallationKeys

log = logging.getLogger(__name__)

_POLL_S, _STANDBY_POLL_S, _RELEASE_S = 2, 1, 3

OnLead = Callable[[list[ObjectKey], list[ObjectKey]], None]
"""Takes all ModelDeployments, and all Teams."""


class Leadership:
    def __init__(
        self,
        kube: Kube,
        lease: Lease,
        keys: InstallationKeys,
        owners: NameOwners,
        publisher: CatalogPublisher,
        on_lead: OnLead,
    ) -> None:
        self._kube, self._lease, self._keys, self._owners, self._publisher = kube, lease, keys, owners, publisher
        self._on_lead = on_lead
        self.stands_by = False
        """Another operator has the Lease."""

    async def keep(self) -> None:
        warned = False
        while True:
            await asyncio.sleep(_STANDBY_POLL_S if self.stands_by else _POLL_S)
            try:
                await self.renew()
                warned = False
            except (ApiError, TimeoutError) as error:
                if not self._publisher.leads and not warned:
                    log.warning("the API server is out of reach, so no catalog is published: %r", error)
                    warned = True

    async def renew(self) -> None:
        if (taken_at := await self._take()) is None:
            return
        if self._publisher.leads:
            self._publisher.renewed_at = taken_at
            return
        resources = await self._resync()
        if taken_at := await self._take():  # In a large cluster, that has used up much of the Lease.
            self._publisher.renewed_at = taken_at
            self._on_lead(*resources)

    async def _take(self) -> float | None:
        """When it asked for the Lease, if it has it."""
        asked_at, stood_by = time.monotonic(), self.stands_by
        async with asyncio.timeout(API_TIMEOUT_S):
            await self._keys.refresh()
            self.stands_by = not await self._lease.take()
        if self.stands_by != stood_by:
            log.info("another operator leads" if self.stands_by else "this operator leads")
        if self.stands_by:
            self._publisher.step_down()
        return None if self.stands_by else asked_at

    async def resign(self) -> None:
        self._publisher.step_down()
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_S):
                await self._lease.release()

    async def _resync(self) -> tuple[list[ObjectKey], list[ObjectKey]]:
        """Every resource is observed before anything is published."""
        self._owners.invalidate()
        # The oldest comes first, so that it wins a name that several want.
        resources = sorted(
            await self._kube.list("ModelDeployment"), key=lambda one: one["metadata"]["creationTimestamp"]
        )
        names = {ObjectKey.of(resource): resource.get("status", {}).get("servedNames", []) for resource in resources}
        # A name that is served with no ServedName, as after an upgrade, goes to the namespace that serves it.
        for key, held in names.items():
            await self._owners.claim(key.namespace, held)
        self._publisher.start_over(names)
        return list(names), list(map(ObjectKey.of, await self._kube.list("Team")))
