"""Saying in plain words what is wrong with a ModelDeployment."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.quantities import HOLDS_A_CHECKPOINT
from cairn_crds.status import Problem
from cairn_engines.registry import runtime_of
from cairn_engines.revision import revision
from cairn_operator.jobs import FAILED_EXIT, checked_revision, probe_failed
from cairn_operator.naming import GPU, MAX_NAMES, Object, as_text, token_secret_name
from cairn_operator.node_capacity import allocatable, labelled
from cairn_operator.observed import Observed
from cairn_operator.plan import Plan
from cairn_operator.worker_pod import gpu_labels, gpu_resource
from cairn_operator.workers import Worker, condition, has_condition, terminated_state, termination_message

_CRASHES = 2
_MAX_LISTED = 5
# None of these keeps a worker from coming.
_TRANSIENT = (
    "Crashed",
    "CapacityTooSmall",
    "FeaturesOff",
    "Unsupported",
    "PodStuck",
    "NameTaken",
    "TooManyNames",
    "AdapterUnavailable",
)
_NO_NODE = ("Unschedulable", "NoBlackwellNode", "NoMatchingNode", "NodesTooSmall")
# The Cluster Autoscaler gives a new node this long.
_NODE_START = timedelta(minutes=15)
_CANNOT_START = {
    "ErrImagePull": "ImageUnavailable",
    "ImagePullBackOff": "ImageUnavailable",
    "ErrImageNeverPull": "ImageUnavailable",
    "InvalidImageName": "ImageUnavailable",
    "CreateContainerConfigError": "CannotStart",
    "CreateContainerError": "CannotStart",
}


_SLOW_TRANSFERS = Problem(
    "SlowTransfers",
    "Handing a prompt's state over is slower than computing it, or fails, so turns go straight to decode workers. "
    "/admin/workers says which. Give the workers RDMA, or remove spec.prefill and raise spec.decode.replicas.",
)


def find_problems(deployment: ModelDeployment, observed: Observed, plan: Plan) -> list[Problem]:
    """Causes come before their symptoms, and each reason comes once."""
    job_pods, check_pods = (
        observed.pods_of(job) if job and observed.find(job) else [] for job in (plan.job, plan.check)
    )
    pods = [pod for worker in observed.workers if not worker.draining for pod in worker.pods]
    pods += job_pods[-1:] + check_pods[-1:]
    found = [
        *_of_permission(deployment, observed),
        *_of_names(deployment, observed),
        *_of_inputs(observed),
        *_of_policy(observed),
        *_of_download(plan.job, job_pods),
        *_of_check(plan.check, check_pods),
        *_of_nodes(deployment, observed),
        *_of_room(deployment, observed, plan, pods),
        *_of_stalls(observed),
        *(problem for pod in pods for problem in _of_containers(pod)),
        *([_SLOW_TRANSFERS] if observed.slow_transfers else []),
        *_of_adapters(observed, plan),
        *_of_stored_spec(deployment),
        *(Problem("FeaturesOff", f"About a worker: {note}") for note in filter(None, [observed.worker_note])),
    ]
    first: dict[str, Problem] = {}
    for problem in found:
        first.setdefault(problem.reason, problem)
    return list(first.values())


def expects_workers(deployment: ModelDeployment, observed: Observed, plan: Plan, problems: Sequence[Problem]) -> bool:
    """Whether a decode worker is ready, or on its way."""

    def is_under_way(worker: Worker) -> bool:
        may_serve = worker.revision in plan.step.serving or not (plan.check and has_condition(plan.check, "Failed"))
        problems_of_pods = (
            problem for pod in worker.pods for problem in (*_of_mounts(pod, observed), *_of_containers(pod))
        )
        return worker.placed and not worker.draining and may_serve and is_transient(list(problems_of_pods))

    def is_transient(found: Sequence[Problem]) -> bool:
        return all(problem.reason in transient for problem in found)

    spec, transient = deployment.spec, (*_TRANSIENT, *(_NO_NODE if _awaits_node(observed) else ()))
    has_pools = spec.is_asleep or all(map(spec.replicas, runtime_of(spec).needed_roles(spec)))
    wants_some = has_pools and deployment.served_name not in observed.taken_names
    under_way = any(is_under_way(worker) for worker in observed.workers if worker.role == "decode")
    return under_way or (wants_some and is_transient(problems))


def _awaits_node(observed: Observed) -> bool:
    """A model that has run had a node for it, so one that was taken back or scaled away is likely to be replaced."""
    made = [datetime.fromisoformat(pod["metadata"]["creationTimestamp"]) for pod in _unplaced(observed.pods)]
    return bool(observed.status.history and made) and observed.now < min(made) + _NODE_START


def waiting_for(observed: Observed, plan: Plan) -> str:
    """For a team, which may know nothing else of the deployment."""
    if _awaits_node(observed):
        return "a node"
    if plan.job and not has_condition(plan.job, "Complete"):
        return "its weights to download"
    return "a new revision to pass its check" if plan.check and plan.step.awaits_check else "a worker to start"


def _of_permission(deployment: ModelDeployment, observed: Observed) -> Iterator[Problem]:
    if observed.forbidden_fields:
        yield Problem(
            "WrongNamespace",
            f"Cairn's own namespace holds its keys, so a ModelDeployment there may not have "
            f"{', '.join(observed.forbidden_fields[:_MAX_LISTED])}. Move it to another namespace.",
        )
    if observed.foreign_token:
        name = token_secret_name(deployment)
        yield Problem("SecretInvalid", f"The Secret {name} is not a token that Cairn made. Delete it, for a new one.")


def _of_names(deployment: ModelDeployment, observed: Observed) -> Iterator[Problem]:
    wanted = {name: observed.taken_names[name] for name in deployment.served_names if name in observed.taken_names}
    if taken := [f"The name {name!r} belongs to {holder}." for name, holder in wanted.items() if holder]:
        advice = "Choose another served name or alias. A name moves to another namespace only by its ServedName."
        yield Problem("NameTaken", " ".join([*taken[:_MAX_LISTED], advice]))
    if not observed.forbidden_fields and (free := [name for name, holder in wanted.items() if not holder]):
        yield Problem(
            "TooManyNames",
            f"This namespace owns {MAX_NAMES} served names, so it cannot take {free[0]!r}. "
            "Have the ServedNames that it no longer uses deleted.",
        )


def _of_stored_spec(deployment: ModelDeployment) -> Iterator[Problem]:
    """The API server refuses these, but for a resource that already has them."""
    for check in deployment.spec.checks:
        if not check.holds(deployment.spec):
            yield Problem("Unsupported", f"{check.field} {check.message}.")
    size = deployment.spec.checkpoints.capacity_per_worker
    if size and not HOLDS_A_CHECKPOINT.holds(size):
        yield Problem("CapacityTooSmall", f"checkpoints.capacityPerWorker: {size} {HOLDS_A_CHECKPOINT.message}.")


def _of_inputs(observed: Observed) -> Iterator[Problem]:
    for reference in observed.missing_keys:
        yield Problem("SecretMissing", f"The Secret {reference.name}, with the key {reference.key}, is missing.")
    if observed.missing_claim:
        yield Problem("ClaimMissing", f"The PersistentVolumeClaim {observed.missing_claim} is missing.")


def _of_policy(observed: Observed) -> Iterator[Problem]:
    if observed.policy and (refusal := observed.policy.refusal):
        yield Problem("PreserveImpossible", refusal)


def _of_download(job: Object | None, pods: list[Object]) -> Iterator[Problem]:
    if job is None or has_condition(job, "Complete"):
        return
    failed = [pod["status"] for pod in pods if pod["status"].get("phase") == "Failed"]
    if failed or has_condition(job, "Failed"):
        message = [
            termination_message(container) for status in failed for container in status.get("containerStatuses", ())
        ]
        cause = message[-1].rstrip(".") if message and message[-1] else "The download failed"
        advice = "Delete the Job {} to try again." if has_condition(job, "Failed") else "The Job {} is trying again."
        yield Problem("DownloadFailed", f"{cause}. {advice.format(job['metadata']['name'])}")


def _of_adapters(observed: Observed, plan: Plan) -> Iterator[Problem]:
    for lora, job, obstacle in plan.adapters:
        if obstacle:
            yield Problem("AdapterUnavailable", obstacle)
        elif job and observed.find(job):
            pods = observed.pods_of(job)
            waiting = (Problem("Unschedulable", _unschedulable(pod)) for pod in _unplaced(pods))
            starting = (problem for pod in pods[-1:] for problem in _of_containers(pod))
            for problem in (*_of_download(job, pods), *waiting, *starting):
                yield Problem("AdapterUnavailable", f"The adapter {lora.name}: {problem.message}")


def _of_check(job: Object | None, pods: list[Object]) -> Iterator[Problem]:
    if job is None:
        return
    name, candidate, ended = job["metadata"]["name"], checked_revision(job), has_condition(job, "Failed")
    statuses = [one for pod in pods for one in pod["status"].get("containerStatuses", ())]
    failed = [container for container in statuses if terminated_state(container).get("exitCode")]
    message = termination_message(failed[-1]).rstrip(".") if failed else ""
    if probe_failed(job):
        yield Problem(
            "CheckFailed",
            f"Revision {candidate} gets no traffic, because it failed the check: {message or 'its pod is gone'}. "
            f"See the log of the Job {name}. Mend or revert the spec, or delete the Job to check again.",
        )
    elif ended or (failed and terminated_state(failed[-1])["exitCode"] != FAILED_EXIT):
        late = condition(job, "Failed").get("reason") == "DeadlineExceeded"
        cause = "It took longer than rollout.check.timeout" if late else message or "Its pod failed"
        advice = f"Delete the Job {name} to check again." if ended else f"The Job {name} is trying again."
        yield Problem("CheckError", f"The check of revision {candidate} reached no verdict. {cause}. {advice}")


def _of_nodes(deployment: ModelDeployment, observed: Observed) -> Iterator[Problem]:
    spec = deployment.spec
    labels, gpus = gpu_labels(spec.accelerator), max(spec.gpus(role) for role in spec.roles)
    if observed.nodes is None or not gpus:
        return
    resource = gpu_resource(spec.accelerator)
    sizes = [int(allocatable(node, resource)) for node in labelled(observed.nodes, labels)]
    if not sizes:
        what = "Blackwell node" if "blackwell" in labels.values() else "node with this accelerator"
        reason = "NoBlackwellNode" if "blackwell" in labels.values() else "NoMatchingNode"
        yield Problem(
            reason, f"There is no {what}: none is labelled {as_text(labels)}. Add one, or set spec.accelerator."
        )
    elif gpus > max(sizes):
        what, where = "GPUs" if resource == GPU else f"of {resource}", f" labelled {as_text(labels)}" if labels else ""
        yield Problem(
            "NodesTooSmall",
            f"A pod needs {gpus} {what}, and no node{where} has more than {max(sizes)}. "
            "Lower gpus, and raise nodes to span several.",
        )


def _of_room(deployment: ModelDeployment, observed: Observed, plan: Plan, pods: list[Object]) -> Iterator[Problem]:
    pools, target = plan.state.pools, revision(deployment)
    unplaced = _unplaced(pods)
    rolling = any(revision != target for _, revision in pools)
    if rolling and any(pool.lacks_room for (_, revision), pool in pools.items() if revision == target):
        starting = any(w.placed and not w.ready and w.revision == target for w in observed.workers)
        if plan.state.quiet and not plan.scales_down and not starting:
            yield Problem(
                "RolloutBlocked",
                f"There is no room for a worker of revision {target}, and no other may stop. "
                f"{_unschedulable(unplaced[0]) + ' ' if unplaced else ''}"
                "Add GPUs, raise rollout.maxUnavailable, or revert the spec.",
            )
    elif unplaced and not any(_of_nodes(deployment, observed)):
        yield Problem("Unschedulable", _unschedulable(unplaced[0]))


def _unplaced(pods: Sequence[Object]) -> list[Object]:
    return [pod for pod in pods if condition(pod, "PodScheduled").get("reason") == "Unschedulable"]


def _unschedulable(pod: Object) -> str:
    cause = condition(pod, "PodScheduled").get("message", "").partition(". ")[0].rstrip(".")
    return f"No node can take the pod {pod['metadata']['name']}: {cause}."


def _of_stalls(observed: Observed) -> Iterator[Problem]:
    for owner in observed.objects:
        if cause := observed.refusal(owner):
            yield Problem("PodsRefused", f"The pods of {owner['metadata']['name']} are refused: {cause}")
    for pod in observed.pods:
        yield from _of_mounts(pod, observed)
    for pod in observed.stuck_pods:
        name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
        yield Problem("PodStuck", f"The pod {name} does not stop. If its node, {node}, is gone, delete that Node.")


def _of_mounts(pod: Object, observed: Observed) -> Iterator[Problem]:
    if cause := observed.warning(pod, "FailedMount", "FailedAttachVolume"):
        yield Problem("CannotStart", f"The pod {pod['metadata']['name']} cannot start: {cause}")


def _of_containers(pod: Object) -> Iterator[Problem]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting, ending = container.get("state", {}).get("waiting", {}), terminated_state(container)
        if reason := _CANNOT_START.get(waiting.get("reason")):
            cause = f"its image {container['image']} cannot be pulled" if reason == "ImageUnavailable" else None
            yield Problem(reason, f"The pod {name} cannot start: {cause or waiting.get('message', reason)}.")
        elif not container["ready"] and pod["spec"].get("restartPolicy") != "Never" and _has_crashed(container):
            how = (
                "ran out of memory" if ending.get("reason") == "OOMKilled" else f"exited with code {ending['exitCode']}"
            )
            message = f", saying: {words}" if (words := termination_message(container)) else "."
            what = f"Its {container['name']} container {how}{message}"
            if container["restartCount"] >= _CRASHES:
                yield Problem("CrashLoop", f"The pod {name} keeps crashing. {what}")
            else:
                yield Problem("Crashed", f"The pod {name} has crashed, and is starting again. {what}")


def _has_crashed(container: Object) -> bool:
    """A clean exit counts once it keeps happening, as when a probe has the container stopped."""
    backs_off = container.get("state", {}).get("waiting", {}).get("reason") == "CrashLoopBackOff"
    ending = terminated_state(container)
    return bool(ending and (ending.get("exitCode") or (backs_off and container["restartCount"] >= _CRASHES)))
