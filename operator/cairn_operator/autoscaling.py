"""The sizes of autoscaled pools, from the routers' demand. A pass takes them for the spec's `replicas`."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from cairn_crds.model_deployment import ModelDeployment, ModelDeploymentSpec, Role
from cairn_crds.quantities import to_seconds
from cairn_crds.status import Status
from cairn_engines.registry import runtime_of
from cairn_operator.autoscaler import MAX_START_S, POLL_S, Autoscaler
from cairn_operator.catalog_publisher import ObjectKey
from cairn_operator.naming import Object
from cairn_operator.observed import Observed
from cairn_operator.workers import condition
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.demand import Demand, read_demand

log = logging.getLogger(__name__)

_SILENCE_S = 30
_DELETION_COST, _MAX_COST = "controller.kubernetes.io/pod-deletion-cost", 2**31 - 1


@dataclass
class Scaled:
    """One ModelDeployment."""

    spec: ModelDeploymentSpec
    used_at: float
    sizes: dict[Role, int]
    deployment_id: str = ""
    start_s: float = 0
    is_up: bool = True
    """It has a ready decode worker."""
    demand: Demand = field(default_factory=Demand)
    _woken_at: float | None = None
    _heard_at: float | None = None
    _autoscalers: dict[Role, Autoscaler] = field(default_factory=dict)

    def update(self, now: float, demand: Demand | None) -> None:
        """With no word from the routers each pool keeps its size, but none stays empty for long."""
        if demand or self._heard_at is None:
            self._heard_at = now
        if not self.sizes.get("decode") or self._woken_at is None:
            self._woken_at = now
        # Or a short idleTimeout would stop its workers before they had started.
        is_starting = bool(self.sizes.get("decode")) and not self.is_up and now < self._woken_at + MAX_START_S
        if is_starting or (demand.in_use if demand else now > self._heard_at + _SILENCE_S):
            self.used_at = now
        self.demand = demand or self.demand
        self.sizes = {role: self._size(role, now, demand) for role in self.spec.roles}

    def _size(self, role: Role, now: float, demand: Demand | None) -> int:
        spec, size = self.spec, self.sizes.get(role, self.spec.replicas(role))
        if (demand or not size) and (self._is_idle("decode", now) or self._is_idle(role, now)):
            self._autoscalers.pop(role, None)
            return 0
        if not (bounds := spec.pool(role).autoscaling):
            return spec.replicas(role)
        least, most = max(1, bounds.min_replicas), bounds.max_replicas
        if demand is None:
            self._autoscalers.pop(role, None)
            return min(most, max(least, size))
        autoscaler = self._autoscalers.setdefault(role, Autoscaler(size, now))
        return autoscaler.update(now, demand.need(role) / spec.ranks(role), least, most, self.start_s)

    def _is_idle(self, role: Role, now: float) -> bool:
        bounds = self.spec.pool(role).autoscaling
        # Where decode cannot serve alone, prefill goes only with it.
        if not bounds or bounds.min_replicas or (role == "prefill" and runtime_of(self.spec).is_paired(self.spec)):
            return False
        return now >= self.used_at + to_seconds(bounds.idle_timeout)


class Autoscaling:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._scaled: dict[ObjectKey, Scaled] = {}

    def sized(self, key: ObjectKey, deployment: ModelDeployment, status: Status) -> ModelDeployment:
        """With the chosen sizes for its `replicas`. After a start, they are those that its status has."""
        spec, now = deployment.spec, time.monotonic()
        if not spec.is_autoscaled:
            self.forget(key)
            return deployment
        is_new = key not in self._scaled
        if is_new:
            chosen = {role: pool.desired_replicas for role in spec.roles if (pool := getattr(status, role))}
            sizes = {role: size for role, size in chosen.items() if size is not None}
            self._scaled[key] = Scaled(spec, float("-inf") if sizes.get("decode") == 0 else now, sizes)
        if (scaled := self._scaled[key]).spec != spec or is_new:
            scaled.spec = spec
            scaled.update(now, None)
        pools: dict[str, object] = {
            role: spec.pool(role).model_copy(update={"replicas": size}) for role, size in scaled.sizes.items()
        }
        return deployment.model_copy(update={"spec": spec.model_copy(update=pools)})

    def observe(self, key: ObjectKey, observed: Observed, deployment_id: str | None) -> None:
        """`deployment_id` is that of its entry in the catalog."""
        if scaled := self._scaled.get(key):
            scaled.deployment_id = deployment_id or ""
            scaled.is_up = observed.is_up
            scaled.start_s = min(_start_times_s(observed), default=scaled.start_s)

    def deletion_costs(self, key: ObjectKey, observed: Observed) -> Iterator[tuple[Object, dict[str, str]]]:
        """Annotations by which a Deployment stops the worker that has the least to move."""
        if scaled := self._scaled.get(key):
            for pod in (worker.pods[0] for worker in observed.workers if worker.nodes == 1 and not worker.draining):
                name = str(ObjectKey.of(pod))
                tokens = sum(count for one, count in scaled.demand.live_tokens.items() if one.partition("#")[0] == name)
                yield pod, {_DELETION_COST: str(min(tokens, _MAX_COST))}

    def forget(self, key: ObjectKey) -> None:
        self._scaled.pop(key, None)

    def forget_all(self) -> None:
        self._scaled.clear()

    async def keep(self, on_change: Callable[[ObjectKey], None]) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            for key, scaled in list(self._scaled.items()):
                before, its_id = scaled.sizes, scaled.deployment_id
                try:
                    demand = await read_demand(self._connection, its_id) if its_id else Demand()
                except StoreUnavailable:
                    demand = None
                scaled.update(time.monotonic(), demand)
                if scaled.sizes != before:
                    log.info("%s: autoscaling from %s to %s", key, before, scaled.sizes)
                    on_change(key)


def _start_times_s(observed: Observed) -> Iterator[float]:
    """Of its ready decode workers. One that has restarted since it was made gives too long a time."""
    for pod in (worker.pods[0] for worker in observed.workers if worker.ready and worker.role == "decode"):
        if ready_at := condition(pod, "Ready").get("lastTransitionTime"):
            made_at = pod["metadata"]["creationTimestamp"]
            yield (datetime.fromisoformat(ready_at) - datetime.fromisoformat(made_at)).total_seconds()
