"""What the pods of workers and of Jobs have in common."""

from collections.abc import Iterable
from functools import reduce

from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.merge import merge
from cairn_operator.model_volume import claim_mount
from cairn_operator.naming import Object

SCRATCH = "/tmp"
# The one user besides root that vLLM's own image supports.
USER = 2000


def base_pod(deployment: ModelDeployment, name: str, image: str, pull_policy: str | None, *, writes: bool) -> Object:
    """The spec of a pod that can reach the weights."""
    layers = [
        restricted_pod(name, image, pull_policy),
        {"containers": [{"name": name, "env": _hub_token(deployment)}]},
        claim_mount(deployment, name, read_only=not writes),
    ]
    pod: Object = reduce(merge, layers)
    return pod


def restricted_pod(name: str, image: str, pull_policy: str | None) -> Object:
    """A pod's spec that the restricted Pod Security level admits."""
    container = {
        "name": name,
        "image": image,
        **({"imagePullPolicy": pull_policy} if pull_policy else {}),
        "env": variables({"HOME": SCRATCH, "USER": "cairn"}),
        "volumeMounts": [{"name": "scratch", "mountPath": SCRATCH}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "automountServiceAccountToken": False,
        # A Service named vllm would set VLLM_PORT.
        "enableServiceLinks": False,
        # The first process of a container ignores SIGTERM until it has a handler, and reaps no orphans.
        "shareProcessNamespace": True,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def variables(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]


def literal(arguments: Iterable[str], *, expanding: Iterable[str] = ()) -> list[str]:
    """Keeps the kubelet from reading `$(NAME)` in a user's text as a variable."""

    def escape(argument: str) -> str:
        argument = argument.replace("$", "$$")
        for name in expanding:
            argument = argument.replace(f"$$({name})", f"$({name})")
        return argument

    return list(map(escape, arguments))


def _hub_token(deployment: ModelDeployment) -> list[Object]:
    reference = deployment.spec.model.token_secret_ref
    return [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": reference.as_written()}}] if reference else []
