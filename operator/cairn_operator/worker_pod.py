"""A worker's pod: the engine, its placement, and the user's templates over both."""

import math
from functools import reduce

from cairn_crds.model_deployment import Accelerator, ModelDeployment, Role
from cairn_crds.pod_template import WORKER_CONTAINER
from cairn_engines.registry import runtime_of
from cairn_engines.revision import revision
from cairn_operator import naming
from cairn_operator.base_pod import base_pod, download_flags, downloading_pod, weights_in_pod
from cairn_operator.engine_container import engine_pod
from cairn_operator.installation import Installation
from cairn_operator.merge import merge
from cairn_operator.naming import GPU, WORKER_PORT, Object

# A stopping worker goes on accepting requests for this long, in which the routers learn that it is draining.
_NOTICE_S = 5
# An engine that then refuses all calls gets this much longer, so that its peers can fetch its conversations' state.
_FETCHING_S = 25
_EXIT_S = 5
_MIN_CPU = "100m"
_BASE_CORES, _CORES_PER_GPU = 2, 2
_BASE_GIB, _GIB_PER_GPU = 8, 12


def worker_pod(
    deployment: ModelDeployment, role: Role, installation: Installation, commit: str | None = None
) -> Object:
    """The pod template of a pool. `commit` is what `model.revision` was found to name."""
    spec, pool = deployment.spec, deployment.spec.pool(role)
    image = spec.engine.image or installation.pinned_image or installation.image(spec.engine.type)
    pull_policy = None if spec.engine.image else installation.image_pull_policy
    base = {"metadata": {}, "spec": base_pod(deployment, WORKER_CONTAINER, image, pull_policy, writes=False)}
    engine = engine_pod(deployment, role, weights_in_pod(deployment, commit))
    ours = [
        _lifecycle(deployment, role),
        _placement(deployment, role),
        _rdma(deployment),
        _own_download(deployment, installation),
        _container({"env": [variable.as_written() for variable in spec.engine.env]}),
    ]
    users = [template.as_written() for template in (spec.pod_template, pool.pod_template) if template]
    identity = _identity(deployment, role, commit)
    pod: Object = reduce(merge, [base, engine, {"spec": reduce(merge, ours)}, *users, identity])
    # A limit alone is a request too.
    resources = pod["spec"]["containers"][0].get("resources", {})
    given = {*resources.get("requests", ()), *resources.get("limits", ())}
    if requests := {name: amount for name, amount in _default_requests(deployment, role).items() if name not in given}:
        pod = merge(pod, {"spec": _container({"resources": {"requests": requests}})})
    return pod


def gpu_resource(accelerator: Accelerator) -> str:
    return accelerator.resource or GPU


def gpu_labels(accelerator: Accelerator) -> dict[str, str]:
    """The node labels to select, as NVIDIA's feature discovery sets them."""
    capability = accelerator.compute_capability
    family = accelerator.family or (None if capability else "blackwell")
    major, minor = capability.split(".") if capability else (None, None)
    given = {f"{GPU}.family": family, f"{GPU}.compute.major": major, f"{GPU}.compute.minor": minor}
    return {label: value for label, value in given.items() if value and value != "any"}


def _default_requests(deployment: ModelDeployment, role: Role) -> dict[str, str]:
    """A GPU's process keeps a core busy, and so do the engine's scheduler and its API server."""
    spec, runtime = deployment.spec, runtime_of(deployment.spec)
    if not (gpus := spec.gpus(role)) or not runtime.executable:
        return {"cpu": _MIN_CPU}
    memory_gib = _BASE_GIB + _GIB_PER_GPU * gpus + math.ceil(runtime.host_memory_bytes(spec, role) / 2**30)
    return {"cpu": str(_BASE_CORES + _CORES_PER_GPU * gpus), "memory": f"{memory_gib}Gi"}


def _own_download(deployment: ModelDeployment, installation: Installation) -> Object:
    if not deployment.spec.model.downloads_in_each_pod:
        return {}
    return {"initContainers": downloading_pod(deployment, installation, download_flags(deployment))["containers"]}


def _rdma(deployment: ModelDeployment) -> Object:
    """RDMA pins memory, which takes IPC_LOCK. Kubernetes gives an added capability to root alone."""
    transfer = deployment.spec.engine.transfer
    if not (transfer and transfer.rdma_resource):
        return {}
    as_root = {"runAsUser": 0, "runAsNonRoot": False, "capabilities": {"add": ["IPC_LOCK"]}}
    return _container({"resources": {"limits": {transfer.rdma_resource: 1}}, "securityContext": as_root})


def _lifecycle(deployment: ModelDeployment, role: Role) -> Object:
    spec = deployment.spec
    is_fetched_from = runtime_of(spec).refuses_while_stopping and spec.prefill and role == "decode"
    notice_s = _NOTICE_S + (min(_FETCHING_S, spec.rollout.drain_s) if is_fetched_from else 0)
    handler: Object = {"sleep": {"seconds": notice_s}}
    # In a worker of several pods, the launcher runs it.
    if spec.pool(role).nodes == 1 and (script := runtime_of(spec).before_stop(spec, role, WORKER_PORT)):
        handler = {"exec": {"command": ["python3", "-c", f"import time; time.sleep({notice_s})\n{script}"]}}
    notice = _container({"lifecycle": {"preStop": handler}})
    return notice | {"terminationGracePeriodSeconds": notice_s + spec.rollout.drain_s + _EXIT_S}


def _placement(deployment: ModelDeployment, role: Role) -> Object:
    spread = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": naming.selector(deployment, role, revision(deployment))},
    }
    placement: Object = {"topologySpreadConstraints": [spread]}
    if gpus := deployment.spec.gpus(role):
        placement |= _container({"resources": {"limits": {gpu_resource(deployment.spec.accelerator): gpus}}})
        placement["nodeSelector"] = gpu_labels(deployment.spec.accelerator)
        placement["tolerations"] = [{"key": GPU, "operator": "Exists"}]
    return placement


def _identity(deployment: ModelDeployment, role: Role, commit: str | None) -> Object:
    ranks, model = deployment.spec.ranks(role), deployment.spec.model
    annotations = {
        naming.ENGINE: deployment.spec.engine.type,
        naming.NODES: str(deployment.spec.pool(role).nodes),
        naming.SERVED_NAME: deployment.served_name,
        naming.COMMIT: commit,
        naming.ADAPTERS: None if model.adapters is None else "true",
        naming.TASK: None if model.generates else model.task,
        naming.RANKS: str(ranks) if ranks > 1 else None,
        naming.PAIRED: "true" if runtime_of(deployment.spec).is_paired(deployment.spec) else None,
    }
    given = {name: value for name, value in annotations.items() if value}
    return {"metadata": {"labels": naming.labels(deployment, role, revision(deployment)), "annotations": given}}


def _container(fields: Object) -> Object:
    return {"containers": [{"name": WORKER_CONTAINER, **fields}]}
