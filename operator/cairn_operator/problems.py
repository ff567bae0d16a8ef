"""Saying in plain words what is wrong with a ModelDeployment."""

from collections.abc import Iterator
from typing import NamedTuple

from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.capacity import labelled, room
from cairn_operator.check_job import FAILED_EXIT, checked_revision, found_a_fault
from cairn_operator.naming import GPU, Object, as_text
from cairn_operator.observed import Observed
from cairn_operator.plan import Plan
from cairn_operator.worker_pod import gpu_labels
from cairn_operator.workers import condition, holds
from cairn_worker.revision import revision

_CRASHES = 2
_MOST_QUOTED = 400
_CANNOT_START = {
    "ErrImagePull": "ImageUnavailable",
    "ImagePullBackOff": "ImageUnavailable",
    "ErrImageNeverPull": "ImageUnavailable",
    "InvalidImageName": "ImageUnavailable",
    "CreateContainerConfigError": "CannotStart",
    "CreateContainerError": "CannotStart",
}


class Problem(NamedTuple):
    reason: str
    message: str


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
        *_of_inputs(observed),
        *_of_policy(observed),
        *_of_download(plan.job, job_pods),
        *_of_check(plan.check, check_pods),
        *_of_nodes(deployment, observed),
        *_of_room(deployment, observed, plan, pods),
        *_of_stalls(observed),
        *(problem for pod in pods for problem in _of_containers(pod)),
        *([_SLOW_TRANSFERS] if observed.slow_transfers else []),
    ]
    first: dict[str, Problem] = {}
    for problem in found:
        first.setdefault(problem.reason, problem)
    return list(first.values())


def last_words(container: Object) -> str:
    """Of a container's status: the last line that it wrote before it ended."""
    ending = _ending(container)
    lines = ending.get("message", "").strip().splitlines()
    return str(lines[-1][:_MOST_QUOTED] if lines else "")


def _of_inputs(observed: Observed) -> Iterator[Problem]:
    if observed.taken_names:
        taken = (f"The name {name!r} is already served by {holder}." for name, holder in observed.taken_names.items())
        yield Problem("NameTaken", f"{' '.join(taken)} Change model.servedName or model.aliases.")
    for reference in observed.missing_keys:
        yield Problem("SecretMissing", f"The Secret {reference.name}, with the key {reference.key}, is missing.")
    if observed.missing_claim:
        yield Problem("ClaimMissing", f"The PersistentVolumeClaim {observed.missing_claim} is missing.")


def _of_policy(observed: Observed) -> Iterator[Problem]:
    if observed.policy and (refusal := observed.policy.refusal):
        yield Problem("PreserveImpossible", refusal)


def _of_download(job: Object | None, pods: list[Object]) -> Iterator[Problem]:
    if job is None or holds(job, "Complete"):
        return
    failed = [pod["status"] for pod in pods if pod["status"].get("phase") == "Failed"]
    if failed or holds(job, "Failed"):
        said = [last_words(container) for status in failed for container in status.get("containerStatuses", ())]
        cause = said[-1].rstrip(".") if said and said[-1] else "The download failed"
        advice = "Delete the Job {} to try again." if holds(job, "Failed") else "The Job {} is trying again."
        yield Problem("DownloadFailed", f"{cause}. {advice.format(job['metadata']['name'])}")


def _of_check(job: Object | None, pods: list[Object]) -> Iterator[Problem]:
    if job is None:
        return
    name, candidate, ended = job["metadata"]["name"], checked_revision(job), holds(job, "Failed")
    statuses = [one for pod in pods for one in pod["status"].get("containerStatuses", ())]
    failed = [container for container in statuses if _ending(container).get("exitCode")]
    said = last_words(failed[-1]).rstrip(".") if failed else ""
    if found_a_fault(job):
        yield Problem(
            "CheckFailed",
            f"Revision {candidate} gets no traffic, because it failed the check: {said or 'its pod is gone'}. "
            f"See the log of the Job {name}. Mend or revert the spec, or delete the Job to check again.",
        )
    elif ended or (failed and _ending(failed[-1])["exitCode"] != FAILED_EXIT):
        late = condition(job, "Failed").get("reason") == "DeadlineExceeded"
        cause = "It took longer than rollout.check.timeout" if late else said or "Its pod failed"
        advice = f"Delete the Job {name} to check again." if ended else f"The Job {name} is trying again."
        yield Problem("CheckError", f"The check of revision {candidate} reached no verdict. {cause}. {advice}")


def _of_nodes(deployment: ModelDeployment, observed: Observed) -> Iterator[Problem]:
    spec = deployment.spec
    labels, gpus = gpu_labels(spec.accelerator), max(spec.gpus(role) for role in spec.roles)
    if observed.nodes is None or not gpus:
        return
    sizes = [int(room(node, GPU)) for node in labelled(observed.nodes, labels)]
    if not sizes:
        what = "Blackwell node" if "blackwell" in labels.values() else "node with this accelerator"
        reason = "NoBlackwellNode" if "blackwell" in labels.values() else "NoMatchingNode"
        yield Problem(
            reason, f"There is no {what}: none is labelled {as_text(labels)}. Add one, or set spec.accelerator."
        )
    elif gpus > max(sizes):
        yield Problem(
            "NodesTooSmall",
            f"A pod needs {gpus} GPUs, and no node labelled {as_text(labels)} has more than {max(sizes)}. "
            "Lower gpus, and raise nodes to span several.",
        )


def _of_room(deployment: ModelDeployment, observed: Observed, plan: Plan, pods: list[Object]) -> Iterator[Problem]:
    pools, target = plan.situation.pools, revision(deployment)
    unplaced = [pod for pod in pods if condition(pod, "PodScheduled").get("reason") == "Unschedulable"]
    rolling = any(revision != target for _, revision in pools)
    if rolling and any(pool.crowded for (_, revision), pool in pools.items() if revision == target):
        starting = any(w.placed and not w.ready and w.revision == target for w in observed.workers)
        if plan.situation.quiet and not plan.sheds and not starting:
            yield Problem(
                "RolloutBlocked",
                f"There is no room for a worker of revision {target}, and no other may stop. "
                f"{_unschedulable(unplaced[0]) + ' ' if unplaced else ''}"
                "Add GPUs, raise rollout.maxUnavailable, or revert the spec.",
            )
    elif unplaced and not any(_of_nodes(deployment, observed)):
        yield Problem("Unschedulable", _unschedulable(unplaced[0]))


def _unschedulable(pod: Object) -> str:
    cause = condition(pod, "PodScheduled").get("message", "").partition(". ")[0].rstrip(".")
    return f"No node can take the pod {pod['metadata']['name']}: {cause}."


def _of_stalls(observed: Observed) -> Iterator[Problem]:
    for owner in observed.objects:
        if cause := observed.refusal(owner):
            yield Problem("PodsRefused", f"The pods of {owner['metadata']['name']} are refused: {cause}")
    for pod in observed.pods:
        if cause := observed.warning(pod, "FailedMount", "FailedAttachVolume"):
            yield Problem("CannotStart", f"The pod {pod['metadata']['name']} cannot start: {cause}")
    for pod in observed.stuck_pods:
        name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
        yield Problem("PodStuck", f"The pod {name} does not stop. If its node, {node}, is gone, delete that Node.")


def _of_containers(pod: Object) -> Iterator[Problem]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting, ending = container.get("state", {}).get("waiting", {}), _ending(container)
        if reason := _CANNOT_START.get(waiting.get("reason")):
            cause = f"its image {container['image']} cannot be pulled" if reason == "ImageUnavailable" else None
            yield Problem(reason, f"The pod {name} cannot start: {cause or waiting.get('message', reason)}.")
        elif not container["ready"] and container["restartCount"] >= _CRASHES and ending.get("exitCode"):
            how = (
                "ran out of memory" if ending.get("reason") == "OOMKilled" else f"exited with code {ending['exitCode']}"
            )
            said = f", saying: {words}" if (words := last_words(container)) else "."
            yield Problem("CrashLoop", f"The pod {name} keeps crashing. Its {container['name']} container {how}{said}")


def _ending(container: Object) -> Object:
    states = (container.get(when, {}).get("terminated") for when in ("state", "lastState"))
    return next(filter(None, states), {})
