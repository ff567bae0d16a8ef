"""Reading pods as workers, and workloads as pools of them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from typing import get_args

from cairn_crds.model import Task
from cairn_crds.model_deployment import ROLES, Role
from cairn_crds.quantities import to_number
from cairn_engines.registry import BY_TYPE
from cairn_operator import naming
from cairn_operator.naming import WORKER_PORT, Object
from cairn_store.catalog import WorkerEntry

_MAX_QUOTED = 400
_MAX_SERVED_NAME = 253
_MAX_GPUS = 16
GPU_RESOURCE = r"nvidia\.com/(gpu|mig-)"


@dataclass(frozen=True)
class Worker:
    """One pod, or the pods that one launcher joins."""

    role: Role
    revision: str
    nodes: int
    index: int
    """The worker's place in its StatefulSet."""
    pods: Sequence[Object]

    @property
    def draining(self) -> bool:
        return any("deletionTimestamp" in pod["metadata"] for pod in self.pods)

    @property
    def paired(self) -> bool:
        return naming.PAIRED in self.pods[0]["metadata"]["annotations"]

    @property
    def placed(self) -> bool:
        return sum("nodeName" in pod["spec"] for pod in self.pods) == self.nodes

    @property
    def ready(self) -> bool:
        return not self.draining and sum(has_condition(pod, "Ready") for pod in self.pods) == self.nodes

    def entries(self, serving_revisions: Sequence[str]) -> list[WorkerEntry]:
        """The worker's entries in the catalog, of which it has none until it has an address."""
        head = next((pod for pod in self.pods if _ordinal(pod) % self.nodes == 0), None)
        if head is None or not (host := _host(head)):
            return []
        metadata, annotations = head["metadata"], head["metadata"]["annotations"]
        entry = WorkerEntry(
            name=f"{metadata['namespace']}/{metadata['name']}",
            url=f"http://{host}:{WORKER_PORT}",
            role=self.role,
            revision=self.revision,
            kind=engine.kind if (engine := BY_TYPE.get(annotations[naming.ENGINE])) else "unknown",
            state="draining" if self.draining else "serving" if self.revision in serving_revisions else "candidate",
            model=annotations[naming.SERVED_NAME][:_MAX_SERVED_NAME],
            paired=self.paired,
            takes_adapters=naming.ADAPTERS in annotations,
            task=next((task for task in get_args(Task) if task == annotations.get(naming.TASK)), "generate"),
        )
        ranks = annotations.get(naming.RANKS, "")
        # Each rank costs every router a probe, so there are no more than the GPUs that its pods really have.
        most = sum(map(_gpus, filter(_host, self.pods)))
        return entry.each_rank(min(most, _number(ranks) or 1))


def read_workers(pods: Iterable[Object]) -> list[Worker]:
    """A pod that has ended is left out: another pod may have its address by now."""
    members: defaultdict[tuple[Role, str, int, int, str], list[Object]] = defaultdict(list)
    for pod in pods:
        metadata = pod["metadata"]
        ended = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
        annotations = metadata.get("annotations", {})
        nodes = _number(annotations.get(naming.NODES, ""))
        if is_pooled(pod) and nodes and {naming.ENGINE, naming.SERVED_NAME} <= annotations.keys() and not ended:
            alone = metadata["name"] if nodes == 1 else ""
            members[*pool_of(pod), nodes, _ordinal(pod) // nodes, alone].append(pod)
    return [Worker(*key[:4], pods) for key, pods in sorted(members.items())]


def is_pooled(obj: Object) -> bool:
    """People take a label off a pod to debug it outside its pool. Routers trust a worker with an empty revision."""
    labels = obj["metadata"]["labels"]
    return labels.get(naming.ROLE) in ROLES and bool(labels.get(naming.REVISION))


def pool_of(obj: Object) -> tuple[Role, str]:
    """The role and revision of a pod or a workload."""
    labels = obj["metadata"]["labels"]
    return labels[naming.ROLE], labels[naming.REVISION]


def nodes_of(workload: Object) -> int:
    return int(workload["spec"]["template"]["metadata"]["annotations"][naming.NODES])


def is_paired(workload: Object) -> bool:
    return naming.PAIRED in workload["spec"]["template"]["metadata"]["annotations"]


def condition(obj: Object, kind: str) -> Object:
    return next((one for one in obj.get("status", {}).get("conditions") or () if one["type"] == kind), {})


def has_condition(obj: Object, kind: str) -> bool:
    return condition(obj, kind).get("status") == "True"


def termination_message(container: Object) -> str:
    """The last line of the termination message in a container's status."""
    lines = terminated_state(container).get("message", "").strip().splitlines()
    return str(lines[-1][:_MAX_QUOTED] if lines else "")


def terminated_state(container: Object) -> Object:
    states = (container.get(when, {}).get("terminated") for when in ("state", "lastState"))
    return next(filter(None, states), {})


def _host(pod: Object) -> str | None:
    """The pod's IP, for a URL. None if it would lead to the router itself, or to the node's metadata service."""
    try:
        address = ip_address(pod.get("status", {}).get("podIP", ""))
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if address.is_loopback or address.is_link_local or address.is_unspecified or address.is_multicast:
        return None
    return f"[{address}]" if address.version == 6 else str(address)


def _gpus(pod: Object) -> int:
    """A pod with none runs one process. One that names its node can ask for any number of a GPU that the node lacks."""
    limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    counts = [to_number(str(count)) for name, count in limits.items() if re.match(GPU_RESOURCE, name)]
    return int(min(max([1, *counts]), _MAX_GPUS))


def _ordinal(pod: Object) -> int:
    return _number(pod["metadata"]["labels"].get("apps.kubernetes.io/pod-index", ""))


def _number(text: str) -> int:
    """A model's owner can write any text there. An error would leave its old addresses in the catalog."""
    return int(text) if re.fullmatch("[0-9]{1,6}", text) else 0
