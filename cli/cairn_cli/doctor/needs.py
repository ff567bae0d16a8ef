"""What a pool needs, read from the pod that the operator would make for it. Pure."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from cairn_cli.doctor.report import Finding
from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_crds.quantities import to_number
from cairn_operator import naming
from cairn_operator.installation import Installation
from cairn_operator.naming import Object
from cairn_operator.worker_pod import worker_pod

_MIN_DRIVER = 580
# Each device plugin has its own names, and NVIDIA's network operator puts some of them under nvidia.com.
_RDMA = re.compile(r"rdma|infiniband|roce\b|mlnx|mellanox|hostdev|/efa$", re.IGNORECASE)


@dataclass(frozen=True)
class Needs:
    deployment: ModelDeployment
    role: Role
    pod: Object
    """The pod's spec."""
    resources: dict[str, float]
    workers: int
    pods_per_worker: int
    shared_memory: float
    memory_limit: float | None

    @property
    def pods(self) -> int:
        return self.workers * self.pods_per_worker

    @property
    def gpu_resource(self) -> str | None:
        return next(filter(is_gpu, self.resources), None)

    @property
    def gpus(self) -> int:
        """Of each pod."""
        return int(self.resources.get(self.gpu_resource or "", 0))

    @property
    def claims(self) -> list[str]:
        sources = (volume.get("persistentVolumeClaim") for volume in self.pod["volumes"])
        return [source["claimName"] for source in sources if source]

    @property
    def wants_rdma(self) -> bool:
        return self.gpus > 0 and (self.role == "prefill" or self.pods_per_worker > 1)

    def flag(self, *names: str) -> str | None:
        """The engine's last value for a flag with any of these names."""
        words = [part for word in self.pod["containers"][0]["command"] for part in word.split("=", 1)]
        values = [value for name, value in pairwise(words) if name.replace("_", "-") in names]
        return values[-1] if values else None


def needs_of(deployment: ModelDeployment, role: Role) -> Needs:
    template = worker_pod(deployment, role, Installation())
    pod, engine = template["spec"], template["spec"]["containers"][0]
    mounts = [mount.get("name") for mount in engine["volumeMounts"] if mount.get("mountPath") == "/dev/shm"]
    volume: Object = next((volume for volume in pod["volumes"] if volume.get("name") in mounts), {})
    limit = engine.get("resources", {}).get("limits", {}).get("memory")
    return Needs(
        deployment,
        role,
        pod,
        resources_of(pod),
        workers=deployment.spec.replicas(role),
        pods_per_worker=int(template["metadata"]["annotations"][naming.NODES]),
        shared_memory=_amount("sizeLimit", volume.get("emptyDir", {}).get("sizeLimit", 0)),
        memory_limit=None if limit is None else _amount("memory", limit),
    )


def resources_of(pod: Object) -> dict[str, float]:
    """What the scheduler counts: a limit with no request is a request."""
    total: Counter[str] = Counter()
    for given in (container.get("resources", {}) for container in pod["containers"]):
        amounts = given.get("limits", {}) | given.get("requests", {})
        total.update({name: _amount(name, amount) for name, amount in amounts.items()})
    return {name: amount for name, amount in total.items() if amount}


def is_rdma(resource: str) -> bool:
    return bool(_RDMA.search(resource))


def is_gpu(resource: str) -> bool:
    return resource.startswith("nvidia.com/") and not is_rdma(resource)


def judge_drivers(versions: Iterable[str], *, is_cairns_image: bool) -> Finding:
    """Only Cairn's own images are known to be built for CUDA 13."""
    majors = {version: version.partition(".")[0] for version in sorted(versions)}
    need = f"Cairn's GPU images are built for CUDA 13, which needs {_MIN_DRIVER} or later."
    if old := [version for version, major in majors.items() if major.isdigit() and int(major) < _MIN_DRIVER]:
        if is_cairns_image:
            return Finding("driver", "failed", f"{', '.join(old)} is too old. {need}")
        return Finding("driver", "warning", f"{', '.join(old)} runs only a build for an older CUDA. {need}")
    if not all(map(str.isdigit, majors.values())):
        return Finding("driver", "unknown", f"Its version is not reported everywhere. {need}")
    return Finding("driver", "passed", f"{', '.join(majors)}.")


def _amount(name: str, quantity: object) -> float:
    try:
        return to_number(str(quantity))
    except (ArithmeticError, KeyError) as error:
        raise ValueError(f"podTemplate: {name}: {quantity!r} is not a quantity; write one like 8 or 64Gi") from error
