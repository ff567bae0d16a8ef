"""What the operator has read from the cluster about one ModelDeployment. By default, nothing is there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.resource import SecretKeyRef
from cairn_crds.status import Status
from cairn_operator.naming import Object
from cairn_operator.workers import Worker, read_workers


@dataclass(frozen=True)
class Observed:
    objects: Sequence[Object] = ()
    """The operator's own, but for pods."""
    pods: Sequence[Object] = ()
    status: Status = field(default_factory=Status.default)
    gpu_nodes: Sequence[Object] | None = None
    """Those that the accelerator selects. They are read only while a pod has no node."""
    missing_keys: Sequence[SecretKeyRef] = ()
    missing_claim: str | None = None
    taken_names: Mapping[str, str] = field(default_factory=dict)
    """The names in the spec that another ModelDeployment holds, and its NAMESPACE/NAME."""
    quiet: bool = True

    @cached_property
    def workers(self) -> list[Worker]:
        return read_workers(self.pods)

    @cached_property
    def workloads(self) -> list[Object]:
        return [one for one in self.objects if one["kind"] in ("Deployment", "StatefulSet")]

    def find(self, wanted: Object) -> Object | None:
        return next((one for one in self.objects if identity(one) == identity(wanted)), None)

    def pods_of(self, job: Object) -> list[Object]:
        """The newest last."""
        uid = job["metadata"]["uid"]
        pods = [pod for pod in self.pods if pod["metadata"]["labels"].get("batch.kubernetes.io/controller-uid") == uid]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def identity(thing: Object) -> tuple[str, str]:
    return thing["kind"], thing["metadata"]["name"]


def needed_keys(deployment: ModelDeployment) -> list[SecretKeyRef]:
    spec = deployment.spec
    from_env = (variable.value_from.secret_key_ref for variable in spec.engine.env if variable.value_from)
    references = [spec.model.token_secret_ref, *(one for one in from_env if one and not one.optional)]
    return list(filter(None, references))
