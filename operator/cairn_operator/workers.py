"""Reading pods as workers, and workloads as pools of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cairn_crds.model_deployment import ROLES, Role
from cairn_operator import naming
from cairn_operator.naming import WORKER_PORT, Object
from cairn_store.catalog import WorkerEntry


@dataclass(frozen=True)
class Worker:
    """One pod, or the pods of one Ray cluster."""

    role: Role
    revision: str
    nodes: int
    index: int
    """Its place in a StatefulSet."""
    pods: Sequence[Object]

    @property
    def draining(self) -> bool:
        return any("deletionTimestamp" in pod["metadata"] for pod in self.pods)

    @property
    def placed(self) -> bool:
        return sum("nodeName" in pod["spec"] for pod in self.pods) == self.nodes

    @property
    def ready(self) -> bool:
        return not self.draining and sum(holds(pod, "Ready") for pod in self.pods) == self.nodes

    def entry(self, serving_revisions: Sequence[str]) -> WorkerEntry | None:
        """None while it has no address."""
        head = next((pod for pod in self.pods if _ordinal(pod) % self.nodes == 0), None)
        if head is None or not (address := head.get("status", {}).get("podIP")):
            return None
        annotations = head["metadata"]["annotations"]
        host = f"[{address}]" if ":" in address else address
        return WorkerEntry(
            name=head["metadata"]["name"],
            url=f"http://{host}:{WORKER_PORT}",
            role=self.role,
            revision=self.revision,
            kind="cairn" if annotations[naming.ENGINE] == "llamacpp" else "vllm",
            state="draining" if self.draining else "serving" if self.revision in serving_revisions else "candidate",
            model=annotations[naming.SERVED_NAME],
        )


def read_workers(pods: Iterable[Object]) -> list[Worker]:
    """A pod that has ended is left out: another pod may have its address by now."""
    members: defaultdict[tuple[Role, str, int, int, str], list[Object]] = defaultdict(list)
    for pod in pods:
        metadata = pod["metadata"]
        ended = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
        if is_pooled(pod) and naming.NODES in metadata.get("annotations", {}) and not ended:
            nodes = int(metadata["annotations"][naming.NODES])
            alone = metadata["name"] if nodes == 1 else ""
            members[*pool_of(pod), nodes, _ordinal(pod) // nodes, alone].append(pod)
    return [Worker(*key[:4], pods) for key, pods in sorted(members.items())]


def is_pooled(thing: Object) -> bool:
    """People take a label off a pod to debug it outside its pool."""
    labels = thing["metadata"]["labels"]
    return labels.get(naming.ROLE) in ROLES and naming.REVISION in labels


def pool_of(thing: Object) -> tuple[Role, str]:
    """The role and revision of a pod or a workload."""
    labels = thing["metadata"]["labels"]
    return labels[naming.ROLE], labels[naming.REVISION]


def nodes_of(workload: Object) -> int:
    return int(workload["spec"]["template"]["metadata"]["annotations"][naming.NODES])


def condition(thing: Object, kind: str) -> Object:
    return next((one for one in thing.get("status", {}).get("conditions") or () if one["type"] == kind), {})


def holds(thing: Object, kind: str) -> bool:
    return condition(thing, kind).get("status") == "True"


def _ordinal(pod: Object) -> int:
    return int(pod["metadata"]["labels"].get("apps.kubernetes.io/pod-index", 0))
