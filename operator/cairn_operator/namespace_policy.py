"""What a ModelDeployment may not have in Cairn's own namespace, where the operator's account and every key are.

A pod's spec has too many ways to a Secret to name them all, so this names the fields that are harmless.
"""

import re
from collections.abc import Iterator

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.pod_template import PodTemplate
from cairn_operator.installation import Installation
from cairn_operator.worker_pod import gpu_resource
from cairn_operator.workers import GPU_RESOURCE

_POD_FIELDS = {
    "affinity",
    "containers",
    "nodeSelector",
    "priorityClassName",
    "tolerations",
    "topologySpreadConstraints",
}
_CONTAINER_FIELDS = {"name", "resources"}
_RESOURCES = {"cpu", "memory", "ephemeral-storage"}
_ENV_SOURCES = {"fieldRef", "resourceFieldRef"}


def forbidden_fields(deployment: ModelDeployment, installation: Installation) -> list[str]:
    in_own_namespace = deployment.metadata.namespace == installation.namespace
    return list(dict.fromkeys(_of_spec(deployment))) if in_own_namespace else []


def _of_spec(deployment: ModelDeployment) -> Iterator[str]:
    spec = deployment.spec
    if spec.model.token_secret_ref:
        yield "model.tokenSecretRef"
    if spec.model.credentials_secret_ref:
        yield "model.credentialsSecretRef"
    # A claim here may be that of a Redis.
    if spec.model.cache:
        yield "model.cache"
    if spec.model.location.scheme == "pvc":
        yield "a pvc:// source"
    if spec.engine.transfer and spec.engine.transfer.rdma_resource:
        yield "engine.transfer.rdmaResource"
    if not re.match(GPU_RESOURCE, gpu_resource(spec.accelerator)):  # RDMA cards can be under nvidia.com/ too.
        yield "accelerator.resource"
    if any(one.value_from and one.value_from.as_written().keys() - _ENV_SOURCES for one in spec.engine.env):
        yield "engine.env.valueFrom"
    templates = {"podTemplate": spec.pod_template} | {f"{r}.podTemplate": spec.pool(r).pod_template for r in spec.roles}
    for place, template in templates.items():
        yield from (f"{place}.{field}" for field in (_of_template(template) if template else ()))


def _of_template(template: PodTemplate) -> Iterator[str]:
    written = template.as_written()
    # Cairn's selectors and network policies, and admission webhooks that mount Secrets, all go by keys with a prefix.
    for part, entries in written.get("metadata", {}).items():
        yield from (f"metadata.{part}[{key}]" for key in entries if "/" in key)
    pod = written.get("spec", {})
    yield from (f"spec.{field}" for field in pod if field not in _POD_FIELDS)
    for container in pod.get("containers", ()):
        yield from (f"spec.containers.{field}" for field in container if field not in _CONTAINER_FIELDS)
        for kind in ("requests", "limits"):
            names = container.get("resources", {}).get(kind, ())
            yield from (f"spec.containers.resources.{kind}[{name}]" for name in names if name not in _RESOURCES)
