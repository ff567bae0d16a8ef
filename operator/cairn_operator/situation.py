"""From the cluster's objects to the numbers that a rollout reads."""

from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.naming import GPU, Object
from cairn_operator.observed import Observed
from cairn_operator.rollout import Pool, Situation
from cairn_operator.workers import Worker, condition, nodes_of, pool_of


def read_situation(deployment: ModelDeployment, observed: Observed) -> Situation:
    pools = {pool_of(workload): _pool(deployment, workload, observed) for workload in observed.workloads}
    return Situation(pools, observed.status.serving_revisions, observed.quiet and not is_shedding(observed))


def is_shedding(observed: Observed) -> bool:
    """A worker that holds a node is stopping, or is about to."""
    return any(worker.draining and worker.placed for worker in observed.workers) or any(
        sum(worker.placed for worker in _members(workload, observed)) > size_of(workload)
        for workload in observed.workloads
    )


def size_of(workload: Object) -> int:
    return int(workload["spec"]["replicas"]) // nodes_of(workload)


def largest_node(observed: Observed) -> int:
    """In GPUs."""
    nodes = observed.gpu_nodes or ()
    return max((int(node.get("status", {}).get("allocatable", {}).get(GPU, 0)) for node in nodes), default=0)


def _pool(deployment: ModelDeployment, workload: Object, observed: Observed) -> Pool:
    members = [worker for worker in _members(workload, observed) if not worker.draining]
    ready = [worker for worker in members if worker.ready]
    # A StatefulSet sheds its last pods, and a Deployment those that are not ready.
    places = {worker.index for worker in ready} if workload["kind"] == "StatefulSet" else range(len(ready))
    refusals = [condition(pod, "PodScheduled").get("message", "") for worker in members for pod in worker.pods]
    could_fit = deployment.spec.gpus(pool_of(workload)[0]) <= largest_node(observed)
    over_quota = "exceeded quota" in condition(workload, "ReplicaFailure").get("message", "")
    return Pool(
        ready=[place in places for place in range(size_of(workload))],
        placed=sum(worker.placed for worker in members),
        crowded=over_quota or (could_fit and any("Insufficient " in refusal for refusal in refusals)),
    )


def _members(workload: Object, observed: Observed) -> list[Worker]:
    return [worker for worker in observed.workers if (worker.role, worker.revision) == pool_of(workload)]
