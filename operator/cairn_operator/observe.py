"""Reading what a plan needs. It comes from the API server itself: a rollout must not act on a stale cache."""

import asyncio

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import Status
from cairn_operator import naming
from cairn_operator.kube import OWNED_KINDS, Kube
from cairn_operator.model_volume import claim_name
from cairn_operator.observed import Observed, needed_keys
from cairn_operator.worker_pod import gpu_labels


async def observe(kube: Kube, namespace: str, deployment: ModelDeployment, status: Status) -> Observed:
    spec, ours = deployment.spec, naming.as_text(naming.labels(deployment))
    pods, *owned = await asyncio.gather(*(kube.list(kind, namespace, ours) for kind in ("Pod", *OWNED_KINDS)))
    token = await kube.get("Secret", namespace, naming.token_secret_name(deployment))

    missing_keys = []
    for reference in needed_keys(deployment):
        secret = await kube.get("Secret", namespace, reference.name)
        if reference.key not in (secret or {}).get("data", {}):
            missing_keys.append(reference)

    claim = claim_name(deployment)
    lacks_claim = claim and await kube.get("PersistentVolumeClaim", namespace, claim) is None

    gpu_nodes = None
    if any(spec.gpus(role) for role in spec.roles) and any("nodeName" not in pod["spec"] for pod in pods):
        gpu_nodes = await kube.list("Node", selector=naming.as_text(gpu_labels(spec.accelerator)))

    objects = [*(one for listed in owned for one in listed), *([token] if token else [])]
    return Observed(objects, pods, status, gpu_nodes, missing_keys, claim if lacks_claim else None)
