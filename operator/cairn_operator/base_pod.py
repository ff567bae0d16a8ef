"""What the pods of workers and of Jobs have in common: their security settings, and where they find the weights."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePosixPath

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.registry import runtime_of
from cairn_engines.revision import digest
from cairn_engines.weights import Weights
from cairn_operator.installation import Installation
from cairn_operator.merge import merge
from cairn_operator.naming import TOKEN_KEY, Object, token_secret_name

SCRATCH = "/tmp"
# The one user besides root that vLLM's own image supports.
USER = 2000
MOUNT = "/models"
_MAX_FOLDER_STEM = 200


def base_pod(deployment: ModelDeployment, name: str, image: str, pull_policy: str | None, *, writes: bool) -> Object:
    """The spec of a pod that can reach the weights."""
    pod = restricted_pod(name, image, pull_policy)
    container = pod["containers"][0]
    if reference := deployment.spec.model.token_secret_ref:
        container["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": reference.as_written()}})
    if volume := _weights_volume(deployment):
        container["volumeMounts"].append({"name": "models", "mountPath": MOUNT, "readOnly": not writes})
        pod["volumes"].append({"name": "models", **volume})
    return pod


def _weights_volume(deployment: ModelDeployment) -> Object | None:
    scheme, place = deployment.spec.model.location
    if claim := claim_name(deployment):
        return {"persistentVolumeClaim": {"claimName": claim}}
    if scheme == "oci":
        return {"image": {"reference": place.partition("//")[0]}}
    return {"emptyDir": {}} if scheme == "s3" else None


def downloading_pod(deployment: ModelDeployment, installation: Installation, flags: Iterable[str]) -> Object:
    """The spec of a pod that downloads to the weights' volume."""
    spec = deployment.spec
    pod = base_pod(deployment, "download", installation.downloader_image, installation.image_pull_policy, writes=True)
    container = {
        "name": "download",
        "command": download_command(flags),
        "env": [variable.as_written() for variable in spec.engine.env],
        # A quota on requests refuses a pod that has none.
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
    }
    if secret := spec.model.credentials_secret_ref:
        container["envFrom"] = [{"secretRef": secret.as_written()}]
    merged: Object = merge(pod, {"containers": [container]})
    return merged


def download_command(flags: Iterable[str]) -> list[str]:
    return literal(["python3", "-m", "cairn_worker.weights.download", *flags, "--report=/dev/termination-log"])


def download_flags(deployment: ModelDeployment) -> list[str]:
    return [
        *Weights.of(deployment.spec.model).flags,
        *(["--gguf"] if runtime_of(deployment.spec).loads_gguf else []),
        f"--folder={cache_folder(deployment)}",
        *([f"--compile-folder={MOUNT}/{compiled}"] if (compiled := compile_folder(deployment)) else []),
    ]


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


def token_variable(deployment: ModelDeployment, name: str) -> Object:
    """An environment variable that holds the workers' token."""
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": token_secret_name(deployment), "key": TOKEN_KEY}}}


def claim_name(deployment: ModelDeployment) -> str | None:
    model = deployment.spec.model
    if model.location.scheme == "pvc":
        return model.location.place.partition("/")[0]
    return model.cache.claim_name if model.cache else None


def cache_folder(deployment: ModelDeployment) -> str:
    """Each choice of files has a folder, which never changes, so that its workers all run the same weights."""
    model = deployment.spec.model
    choice = digest([model.source, model.revision, model.file, model.projector, deployment.spec.engine.type])
    return f"{MOUNT}/cairn/{model.location.place.replace('/', '--')[:_MAX_FOLDER_STEM]}-{choice}"


def compile_folder(deployment: ModelDeployment) -> PurePosixPath | None:
    """Within the claim, and beside the weights."""
    if deployment.spec.model.cache and not runtime_of(deployment.spec).loads_gguf:
        return PurePosixPath(f"{cache_folder(deployment)}.compiled").relative_to(MOUNT)
    return None


def weights_in_pod(deployment: ModelDeployment, commit: str | None) -> Weights:
    model = deployment.spec.model
    weights = Weights.of(model)
    if model.cache or model.location.scheme == "s3":
        return replace(weights, source=f"file://{cache_folder(deployment)}", revision=None)
    if model.location.scheme == "pvc":
        return replace(weights, source=f"file://{MOUNT}/{model.location.place.partition('/')[2]}")
    if model.location.scheme == "oci":
        return replace(weights, source=f"file://{MOUNT}/{model.location.place.partition('//')[2]}")
    return replace(weights, revision=commit) if commit else weights
