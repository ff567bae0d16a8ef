"""A ModelDeployment's Jobs: they download the weights, resolve a branch to its commit, and check a revision."""

import re
from collections.abc import Iterable
from functools import reduce

from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.revision import digest, revision
from cairn_engines.weights import Weights
from cairn_operator import naming
from cairn_operator.base_pod import (
    USER,
    download_command,
    download_flags,
    downloading_pod,
    literal,
    restricted_pod,
    token_variable,
)
from cairn_operator.engine_container import engine_pod
from cairn_operator.history import remembered
from cairn_operator.installation import Installation
from cairn_operator.merge import merge
from cairn_operator.naming import Object
from cairn_operator.observed import Observed
from cairn_operator.worker_pod import worker_pod
from cairn_operator.workers import condition, has_condition, pool_of, termination_message

FAILED_EXIT = 3
"""The check's exit code when a probe failed. Any other code, such as the 1 of a crash, is no verdict."""

_COMMIT = re.compile(r"[0-9a-f]{40}")
# The fields that a Job's pod inherits from the workers' pods.
_ACCESS = ("tolerations", "imagePullSecrets", "serviceAccountName", "securityContext")
_PLACEMENT = ("nodeSelector", "affinity")
_NETWORK = ("hostNetwork", "hostAliases", "dnsPolicy", "dnsConfig")
# A resolve Job that has given up is deleted after this long, and the next one asks again.
_RETRY_S = 300


class Downloads:
    """Jobs that run the downloader on `model.cache`. What they share is made once, since each adapter has one."""

    def __init__(self, deployment: ModelDeployment, installation: Installation) -> None:
        spec, pod = deployment.spec, downloading_pod(deployment, installation, [])
        # The first pod to use a claim may decide which node it is on, so the Job goes where the workers go.
        inherited = _pick(worker_pod(deployment, "decode", installation)["spec"], (*_PLACEMENT, *_ACCESS))
        own = {"restartPolicy": "Never", "securityContext": {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}}
        self._deployment, self._pod = deployment, reduce(merge, [pod, own, inherited])
        inputs = spec.model.model_dump(include={"cache", "token_secret_ref"})
        env = [variable.as_written() for variable in spec.engine.env]
        self._inputs = [inputs, env, inherited, *pod["containers"][0].get("envFrom", ())]

    def job(self, flags: list[str]) -> Object:
        deployment, command = self._deployment, download_command(flags)
        # A Job cannot be changed, so another one takes over. It finds a finished download, and ends at once.
        name = naming.name_of(deployment, "download", digest([command, *self._inputs]))
        layers = [self._pod, {"containers": [{"name": "download", "command": command}]}]
        spec = {"backoffLimit": 4, "template": _template(naming.labels(deployment), layers)}
        return naming.new_object("batch/v1", "Job", name, deployment) | {"spec": spec}


def download_job(deployment: ModelDeployment, installation: Installation) -> Object | None:
    """Downloads the weights to `model.cache`."""
    return Downloads(deployment, installation).job(download_flags(deployment)) if deployment.spec.model.cache else None


def resolve_job(deployment: ModelDeployment, installation: Installation) -> Object | None:
    """Finds one commit for all the pods of a revision, where `model.revision` is a branch or a tag.

    The Job asks the hub, with the workers' token, mirror and network. So the operator needs no route to the hub, and
    sends no request to an address that a model's owner chose.
    """
    if not is_unpinned(deployment):
        return None
    workers = worker_pod(deployment, "decode", installation)
    worker = workers["spec"]["containers"][0]
    weights = Weights.of(deployment.spec.model)
    [engine] = engine_pod(deployment, "decode", weights)["spec"]["containers"]
    # The engine's variables hold a worker's token and address, so the Job does not get them.
    engine_variables = [one["name"] for one in engine["env"]]
    engine_mounts = [one["mountPath"] for one in engine.get("volumeMounts", ())]
    mounts = [one for one in worker["volumeMounts"] if one.get("mountPath") not in engine_mounts]
    env = [one for one in worker["env"] if one.get("name") not in engine_variables]
    pin = ["python3", "-m", "cairn_worker.weights.pin", *weights.flags]
    command = ["sh", "-c", 'exec "$@" >/dev/termination-log', "sh", *pin]
    layers = [
        restricted_pod("resolve", installation.downloader_image, installation.image_pull_policy),
        _run_once("resolve", command, env=env, volumeMounts=mounts, **_pick(worker, ("envFrom",))),
        _pick(workers["spec"], (*_PLACEMENT, *_ACCESS, *_NETWORK, "volumes")),
    ]
    # The user's labels may be what lets a pod out to the hub.
    labels = {key: value for key, value in workers["metadata"]["labels"].items() if key not in naming.POOL_LABELS}
    job = naming.new_object("batch/v1", "Job", naming.name_of(deployment, "resolve", revision(deployment)), deployment)
    return job | {
        "spec": {"backoffLimit": 4, "ttlSecondsAfterFinished": _RETRY_S, "template": _template(labels, layers)}
    }


def check_job(deployment: ModelDeployment, installation: Installation) -> Object | None:
    """Checks a candidate revision, through the routers, before it gets traffic.

    The Job is made before the workers, suspended, so that a candidate is known as one even if the status is lost.
    """
    spec, check, candidate = deployment.spec, deployment.spec.rollout.check, revision(deployment)
    if not check.enabled:
        return None
    command = [
        *("python3", "-m", "cairn_bench.check"),
        f"--url={installation.router_url}",
        f"--model={deployment.served_name}",
        f"--revision={candidate}",
        f"--token-limit={check.token_limit}",
        "--report=/dev/termination-log",
    ]
    layers = [
        restricted_pod("check", installation.control_plane_image, installation.image_pull_policy),
        _run_once("check", command, env=[token_variable(deployment, "CAIRN_API_KEY")]),
        _pick(worker_pod(deployment, "decode", installation)["spec"], _ACCESS),
    ]
    # These settings restart no worker, and may be what fixes a failure, so a change of them calls for another check.
    identity = digest([candidate, check.as_written(), spec.reasoning.as_written(), spec.model.template_kwargs])
    name = naming.name_of(deployment, "check", identity)
    on_verdict = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [FAILED_EXIT]}}
    return naming.new_object("batch/v1", "Job", name, deployment, revision=candidate) | {
        "spec": {
            "suspend": True,
            "backoffLimit": 4,
            "activeDeadlineSeconds": check.timeout_s,
            "podFailurePolicy": {"rules": [on_verdict]},
            "template": _template(naming.labels(deployment, revision=candidate), layers),
        }
    }


def is_unpinned(deployment: ModelDeployment) -> bool:
    """Whether pods that start at different times could load different weights."""
    model = deployment.spec.model
    return model.location.scheme == "hf" and not model.cache and not _COMMIT.fullmatch(model.revision or "")


def pinned_commit(deployment: ModelDeployment, observed: Observed, job: Object | None) -> str | None:
    """The commit of the spec's revision. None until the Job has found it, and for workloads made without one."""
    if job is None:
        return None
    target = revision(deployment)
    if workloads := [one for one in observed.workloads if pool_of(one)[1] == target]:
        found = [one["spec"]["template"]["metadata"]["annotations"].get(naming.COMMIT, "") for one in workloads]
    else:
        current = observed.status.model_commit if observed.status.revision == target else ""
        earlier = remembered(observed, target)
        found = [earlier.model_commit if earlier else "", current, reported_commit(observed, job)]
    return next(filter(_COMMIT.fullmatch, found), None)


def reported_commit(observed: Observed, job: Object) -> str:
    """The commit that a download Job or a resolve Job wrote as its termination message."""
    pods = observed.pods_of(live) if (live := observed.find(job)) else []
    done = [pod["status"] for pod in pods if pod["status"].get("phase") == "Succeeded"]
    reports = (termination_message(container) for status in done for container in status.get("containerStatuses", ()))
    return next(filter(None, reports), "")


def checked_revision(obj: Object) -> str | None:
    """The revision that a check Job is for. None for any other object."""
    return obj["metadata"]["labels"].get(naming.REVISION) if obj["kind"] == "Job" else None


def probe_failed(job: Object) -> bool:
    return has_condition(job, "Failed") and condition(job, "Failed").get("reason") == "PodFailurePolicy"


def _run_once(name: str, command: list[str], **fields: object) -> Object:
    # A quota on requests refuses a pod that has none.
    resources = {"requests": {"cpu": "100m", "memory": "128Mi"}}
    container = {"name": name, "command": literal(command), **fields, "resources": resources}
    return {"containers": [container], "restartPolicy": "Never"}


def _template(labels: dict[str, str], layers: list[Object]) -> Object:
    return {"metadata": {"labels": labels}, "spec": reduce(merge, layers)}


def _pick(source: Object, fields: Iterable[str]) -> Object:
    return {field: source[field] for field in fields if field in source}
