"""What the operator has read from the cluster about one ModelDeployment. By default, nothing is there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.resource import SecretKeyRef
from cairn_crds.status import CanaryStatus, Status
from cairn_operator.naming import Object
from cairn_operator.workers import Worker, condition, has_condition, is_pooled, pool_of, read_workers
from cairn_prompt.policy import Policy

_MAX_LATE = timedelta(minutes=1)
MAX_WORKLOADS = 32
"""Anyone in the namespace can add more, and a plan's time grows with the square of their number."""


@dataclass(frozen=True)
class Observed:
    objects: Sequence[Object] = ()
    """The objects that the operator made, except pods."""
    pods: Sequence[Object] = ()
    status: Status = field(default_factory=Status.default)
    nodes: Sequence[Object] | None = None
    """Nodes are read only while a pod is unscheduled."""
    missing_keys: Sequence[SecretKeyRef] = ()
    missing_claim: str | None = None
    foreign_token: bool = False
    """A Secret that the operator did not make has the name of the workers' token."""
    forbidden_fields: Sequence[str] = ()
    """The spec's fields that Cairn's own namespace does not allow."""
    taken_names: Mapping[str, str | None] = field(default_factory=dict)
    """The names that it may not have, and who has each. None for a free one, if its namespace may own no more."""
    quiet: bool = True
    policy: Policy | None = None
    """The policy of the spec's revision, once a router has probed it."""
    slow_transfers: bool = False
    worker_note: str = ""
    """A feature that the routers have found to be off."""
    canary: CanaryStatus | None = None
    warnings: Sequence[Object] = ()
    """The namespace's Events. They are read only while something is stalled."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    @cached_property
    def workers(self) -> list[Worker]:
        return read_workers(pod for pod in self.pods if not self._is_stuck(pod))

    @property
    def is_up(self) -> bool:
        return any(worker.ready and worker.role == "decode" for worker in self.workers)

    @cached_property
    def stuck_pods(self) -> list[Object]:
        return list(filter(self._is_stuck, self.pods))

    def _is_stuck(self, pod: Object) -> bool:
        """It is long past the end of its grace period, as on a node that is gone."""
        due = pod["metadata"].get("deletionTimestamp")
        return bool(due and datetime.fromisoformat(due) + _MAX_LATE < self.now)

    @cached_property
    def stalled(self) -> list[Object]:
        """Objects that wait for something, and whose status would not say so if it failed."""
        return [one for one in (*self.objects, *self.pods) if _is_stalled(one)]

    def warning(self, obj: Object, *reasons: str) -> str:
        """The message of the newest such Event, while the object is stalled."""
        events = self._warnings_by_uid.get(obj["metadata"]["uid"], ()) if _is_stalled(obj) else ()
        about = [one for one in events if one.get("reason") in reasons and "message" in one]
        return str(max(about, key=lambda event: event.get("lastTimestamp") or "")["message"]) if about else ""

    @cached_property
    def _warnings_by_uid(self) -> Mapping[str, list[Object]]:
        """Each of thousands of pods may have some."""
        indexed = defaultdict(list)
        for event in self.warnings:
            indexed[event["involvedObject"].get("uid")].append(event)
        return indexed

    def refusal(self, owner: Object) -> str:
        """Why the API server refuses the pods of a workload or a Job, if it does."""
        message = condition(owner, "ReplicaFailure").get("message") or self.warning(owner, "FailedCreate")
        # The message starts with a new pod's name at every attempt.
        return str(message.split("forbidden: ")[-1])

    @cached_property
    def workloads(self) -> list[Object]:
        """The oldest first. Beyond the limit, the oldest that do not serve are left out, and so a plan deletes them."""
        found = [one for one in self.objects if one["kind"] in ("Deployment", "StatefulSet") and is_pooled(one)]
        found.sort(key=lambda one: one["metadata"].get("creationTimestamp", ""))
        serving = {self.status.stable_revision, *self.status.serving_revisions}
        left_out = set(map(identity, sorted(found, key=lambda one: pool_of(one)[1] in serving)[:-MAX_WORKLOADS]))
        return [one for one in found if identity(one) not in left_out]

    def find(self, wanted: Object) -> Object | None:
        return next((one for one in self.objects if identity(one) == identity(wanted)), None)

    def pods_of(self, job: Object) -> list[Object]:
        """A Job's pods, the newest last."""
        uid = job["metadata"]["uid"]
        pods = [pod for pod in self.pods if pod["metadata"]["labels"].get("batch.kubernetes.io/controller-uid") == uid]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _is_stalled(obj: Object) -> bool:
    status = obj.get("status", {})
    match obj["kind"]:
        case "StatefulSet":
            return bool(status.get("replicas", 0) < obj["spec"]["replicas"])
        case "Job":
            ended = has_condition(obj, "Complete") or has_condition(obj, "Failed")
            return not (status.get("active") or obj["spec"].get("suspend") or ended)
        case "Pod":
            return "nodeName" in obj["spec"] and condition(obj, "PodReadyToStartContainers").get("status") == "False"
    return False


def identity(obj: Object) -> tuple[str, str]:
    return obj["kind"], obj["metadata"]["name"]


def needed_keys(deployment: ModelDeployment) -> list[SecretKeyRef]:
    spec = deployment.spec
    from_env = (variable.value_from.secret_key_ref for variable in spec.engine.env if variable.value_from)
    references = [spec.model.token_secret_ref, *(one for one in from_env if one and not one.optional)]
    return list(filter(None, references))
