"""From the cluster's objects to the numbers that a rollout reads."""

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of
from cairn_engines.revision import revision
from cairn_operator.jobs import checked_revision
from cairn_operator.naming import REVISION, Object
from cairn_operator.node_capacity import could_fit
from cairn_operator.observed import Observed
from cairn_operator.rollout import Pool, RolloutState
from cairn_operator.workers import Worker, condition, has_condition, is_paired, nodes_of, pool_of

# The most replicas that a spec can ask for, and as many of surge.
_MAX_SIZE = 2000


def read_rollout_state(deployment: ModelDeployment, observed: Observed, check: Object | None) -> RolloutState:
    """`check` is the Job for the spec's revision, if the spec asks for one."""
    pools = {pool_of(workload): _pool(workload, observed) for workload in observed.workloads}
    unchecked = _unchecked({one for _, one in pools}, observed, check) if check else ()
    paired = {pool_of(workload)[1] for workload in observed.workloads if is_paired(workload)}
    if runtime_of(deployment.spec).is_paired(deployment.spec):
        paired.add(revision(deployment))
    quiet = observed.quiet and not is_scaling_down(observed)
    return RolloutState(
        pools, observed.status.serving_revisions, quiet, unchecked, paired, observed.status.stable_revision
    )


def is_scaling_down(observed: Observed) -> bool:
    """A worker that holds a node is stopping, or is about to."""
    return any(worker.draining and worker.placed for worker in observed.workers) or any(
        sum(worker.placed for worker in _members(workload, observed)) > size_of(workload)
        for workload in observed.workloads
    )


def size_of(workload: Object) -> int:
    """Anyone in the namespace can scale it to billions, and a rollout makes a list of its workers."""
    return min(int(workload["spec"]["replicas"]) // nodes_of(workload), _MAX_SIZE)


def _unchecked(running: set[str], observed: Observed, check: Object) -> set[str]:
    known = set(observed.status.serving_revisions)
    if not observed.status.revision:
        # The status is lost. What runs was serving, unless a Job shows that it was a candidate.
        known = running - {checked_revision(one) for one in observed.objects if not has_condition(one, "Complete")}
    target = check["metadata"]["labels"][REVISION]
    return (running | {target}) - (known & running) - ({target} if has_condition(check, "Complete") else set())


def _pool(workload: Object, observed: Observed) -> Pool:
    members = [worker for worker in _members(workload, observed) if not worker.draining]
    ready = [worker for worker in members if worker.ready]
    # A StatefulSet removes its last pods, and a Deployment those that are not ready.
    places = {worker.index for worker in ready} if workload["kind"] == "StatefulSet" else range(len(ready))
    pods = [pod for worker in members for pod in worker.pods]
    waiting = [pod for pod in pods if "Insufficient " in condition(pod, "PodScheduled").get("message", "")]
    over_quota = "exceeded quota" in observed.refusal(workload)
    return Pool(
        ready=[place in places for place in range(size_of(workload))],
        placed=sum(worker.placed for worker in members),
        lacks_room=over_quota or bool(waiting and could_fit(waiting[0], observed.nodes or ())),
    )


def _members(workload: Object, observed: Observed) -> list[Worker]:
    return [worker for worker in observed.workers if (worker.role, worker.revision) == pool_of(workload)]
