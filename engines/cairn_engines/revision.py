"""A revision: the digest of everything that restarts a worker."""

import hashlib
from typing import Any

import msgspec

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of

# Some of these come back below, in a form that does not depend on their spelling.
_LEFT_OUT: dict[str, Any] = {
    "model": {
        "aliases",
        "served_name",
        "chat_template_kwargs",
        "adapters",
        "fallback",
        "max_wait_for_worker",
        "credentials_secret_ref",
    },
    "prefill": {"replicas", "autoscaling", "min_tokens"},
    "decode": {"replicas", "autoscaling"},
    "reasoning": True,
    "checkpoints": True,
    "rollout": True,
}


def revision(deployment: ModelDeployment) -> str:
    """It reads the spec alone, and no field at its default, so that a new release of Cairn restarts no worker."""
    spec = deployment.spec
    given = spec.model_dump(by_alias=True, exclude_defaults=True, exclude=_LEFT_OUT)
    parts = [{name: part for name, part in given.items() if part}, deployment.served_name, spec.rollout.drain_s]
    if spec.model.downloads_in_each_pod and (secret := spec.model.credentials_secret_ref):
        parts.append(secret.name)
    return digest([*parts, *runtime_of(spec).restart_settings(spec)])


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:10]
