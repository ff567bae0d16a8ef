"""The names and labels of a ModelDeployment's objects."""

from typing import Any

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_crds.resource import GROUP
from cairn_engines.revision import digest

Object = dict[str, Any]
"""A Kubernetes object, or a part of one."""

DEPLOYMENT = f"{GROUP}/deployment"
ROLE = f"{GROUP}/role"
REVISION = f"{GROUP}/revision"
# A pod says how to reach it, because the spec that made it may be gone.
ENGINE = f"{GROUP}/engine"
NODES = f"{GROUP}/nodes"
SERVED_NAME = f"{GROUP}/served-name"
COMMIT = f"{GROUP}/commit"
TASK = f"{GROUP}/task"
ADAPTERS = f"{GROUP}/adapters"
RANKS = f"{GROUP}/ranks"
PAIRED = f"{GROUP}/paired"
FILE = f"files.{GROUP}/"
"""Before the name of a file that the annotation holds."""
POOL_LABELS = (ROLE, REVISION)
MANAGED = {"app.kubernetes.io/managed-by": "cairn"}

GPU = "nvidia.com/gpu"
WORKER_PORT = 8000
TOKEN_KEY = "token"
MAX_NAMES = 1000
"""The served names that a namespace can take by using them."""

# A StatefulSet's name has at most 52 characters, of which the role and the revision take 19.
_MAX_STEM = 33


def name_of(deployment: ModelDeployment, *suffixes: str) -> str:
    stem = deployment.metadata.name
    if len(stem) > _MAX_STEM:
        stem = f"{stem[: _MAX_STEM - 6]}{digest(stem)[:6]}"
    return "-".join((stem, *suffixes))


def token_secret_name(deployment: ModelDeployment) -> str:
    return name_of(deployment, "cairn-token")


def peer_service_name(deployment: ModelDeployment) -> str:
    """A Service's name must start with a letter."""
    return f"cairn-{name_of(deployment, 'peers')}"


def selector(deployment: ModelDeployment, role: Role | None = None, revision: str | None = None) -> dict[str, str]:
    given = {DEPLOYMENT: deployment.metadata.name, ROLE: role, REVISION: revision}
    return {label: value for label, value in given.items() if value}


def labels(deployment: ModelDeployment, role: Role | None = None, revision: str | None = None) -> dict[str, str]:
    return MANAGED | selector(deployment, role, revision)


def as_text(labels: dict[str, str]) -> str:
    return ",".join(f"{label}={value}" for label, value in labels.items())


def new_object(api_version: str, kind: str, name: str, deployment: ModelDeployment, **labelled: Any) -> Object:
    place = {"namespace": deployment.metadata.namespace} if deployment.metadata.namespace else {}
    metadata = {"name": name, **place, "labels": labels(deployment, **labelled)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
