"""Reading what a plan needs. It comes from the API server itself: a rollout must not act on a stale cache."""

import asyncio
from dataclasses import replace

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import Status
from cairn_operator import naming
from cairn_operator.base_pod import claim_name
from cairn_operator.installation import Installation
from cairn_operator.kube import OWNED_KINDS, Kube
from cairn_operator.namespace_policy import forbidden_fields
from cairn_operator.naming import Object
from cairn_operator.observed import Observed, needed_keys
from cairn_operator.owner_references import controlled_by
from cairn_operator.secret_values import is_secret_text, secret_text


async def observe(
    kube: Kube, resource: Object, deployment: ModelDeployment, status: Status, installation: Installation
) -> Observed:
    namespace = resource["metadata"]["namespace"]
    owned, pods = await read_owned(kube, resource)
    token = await kube.get("Secret", namespace, naming.token_secret_name(deployment))
    tokens = [token] if token and _is_token(token, deployment) else []

    nodes = await kube.list("Node", asker=namespace) if any("nodeName" not in pod["spec"] for pod in pods) else None
    observed = Observed([*owned, *tokens], pods, status, nodes, foreign_token=token is not None and not tokens)
    if observed.stalled:
        observed = replace(observed, warnings=await kube.list("Event", namespace, field_selector="type=Warning"))
    # A forbidden resource's status must not even show which of Cairn's Secrets exist.
    if forbidden := forbidden_fields(deployment, installation):
        return replace(observed, forbidden_fields=forbidden)
    return await _with_inputs(observed, kube, namespace, deployment)


async def read_owned(kube: Kube, resource: Object) -> tuple[list[Object], list[Object]]:
    """A ModelDeployment's objects, and their pods. It reads nothing of the spec."""
    metadata = resource["metadata"]
    ours = naming.as_text(naming.MANAGED | {naming.DEPLOYMENT: metadata["name"]})
    kinds = ("Pod", "ReplicaSet", *OWNED_KINDS)
    lists = (kube.list(kind, metadata["namespace"], label_selector=ours) for kind in kinds)
    pods, replica_sets, *labelled = await asyncio.gather(*lists)
    owned = controlled_by([resource], (one for listed in labelled for one in listed))
    return owned, controlled_by([*owned, *controlled_by(owned, replica_sets)], pods)


async def _with_inputs(observed: Observed, kube: Kube, namespace: str, deployment: ModelDeployment) -> Observed:
    missing_keys = []
    for reference in needed_keys(deployment):
        secret = await kube.get("Secret", namespace, reference.name)
        if reference.key not in (secret or {}).get("data", {}):
            missing_keys.append(reference)
    claim = claim_name(deployment)
    lacks_claim = claim and await kube.get("PersistentVolumeClaim", namespace, claim) is None
    return replace(observed, missing_keys=missing_keys, missing_claim=claim if lacks_claim else None)


def _is_token(secret: Object, deployment: ModelDeployment) -> bool:
    """Whether Cairn made it, and it fits in a header. Labels are checked, since a restored backup has no owners."""
    is_labelled = naming.labels(deployment).items() <= secret["metadata"].get("labels", {}).items()
    return is_labelled and is_secret_text(secret_text(secret, naming.TOKEN_KEY))
