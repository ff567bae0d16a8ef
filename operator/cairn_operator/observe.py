"""Reading what a plan needs. It comes from the API server itself: a rollout must not act on a stale cache."""

import asyncio
from dataclasses import replace

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import Status
from cairn_operator import naming
from cairn_operator.kube import OWNED_KINDS, Kube
from cairn_operator.model_volume import claim_name
from cairn_operator.observed import Observed, needed_keys


async def observe(kube: Kube, namespace: str, deployment: ModelDeployment, status: Status) -> Observed:
    ours = naming.as_text(naming.labels(deployment))
    lists = (kube.list(kind, namespace, label_selector=ours) for kind in ("Pod", *OWNED_KINDS))
    pods, *owned = await asyncio.gather(*lists)
    token = await kube.get("Secret", namespace, naming.token_secret_name(deployment))

    missing_keys = []
    for reference in needed_keys(deployment):
        secret = await kube.get("Secret", namespace, reference.name)
        if reference.key not in (secret or {}).get("data", {}):
            missing_keys.append(reference)

    claim = claim_name(deployment)
    lacks_claim = claim and await kube.get("PersistentVolumeClaim", namespace, claim) is None

    nodes = await kube.list("Node") if any("nodeName" not in pod["spec"] for pod in pods) else None

    objects = [*(one for listed in owned for one in listed), *([token] if token else [])]
    observed = Observed(objects, pods, status, nodes, missing_keys, claim if lacks_claim else None)
    if not observed.stalled:
        return observed
    return replace(observed, warnings=await kube.list("Event", namespace, field_selector="type=Warning"))
