"""The engine's part of a worker's pod: its command line, environment, ports and probes."""

from functools import reduce
from pathlib import Path

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_crds.pod_template import WORKER_CONTAINER
from cairn_engines.registry import runtime_of
from cairn_engines.revision import revision
from cairn_engines.runtime import STARTUP_S, LaunchOptions, Runtime
from cairn_engines.weights import Weights
from cairn_engines.wire import TOKEN_VARIABLE
from cairn_operator import naming
from cairn_operator.base_pod import SCRATCH, compile_folder, literal, token_variable, variables
from cairn_operator.merge import merge
from cairn_operator.naming import WORKER_PORT, Object

_ADDRESS, _ORDINAL, _CPUS = "CAIRN_POD_IP", "CAIRN_POD_INDEX", "CAIRN_CPUS"
_LAUNCHER_PORT = 8001
_PROBE_S = 2
_FILES, _COMPILED = "/etc/cairn", "/compiled"


def engine_pod(deployment: ModelDeployment, role: Role, weights: Weights) -> Object:
    """The engine's container and volumes, to merge into a pod."""
    spec, runtime = deployment.spec, runtime_of(deployment.spec)
    options = _options(deployment, weights)
    command = [*runtime.wrapper(spec), *runtime.command(deployment, role, options)]
    env = variables(runtime.environment(deployment, role, options))
    if any(f"$({_CPUS})" in argument for argument in command):
        # Threads spin while they wait for each other, so there is one for each core that the pod is sure of.
        env.append({"name": _CPUS, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}})
    if spans_nodes := spec.pool(role).nodes > 1:
        command = [*_launcher(deployment, role, runtime), *command]
        env.append(_from_pod(_ORDINAL, "metadata.labels['apps.kubernetes.io/pod-index']"))

    container: Object = {
        "name": WORKER_CONTAINER,
        "command": literal(command, expanding=(_ADDRESS, _ORDINAL, _CPUS, TOKEN_VARIABLE)),
        "env": [token_variable(deployment, TOKEN_VARIABLE), _from_pod(_ADDRESS, "status.podIP"), *env],
        "ports": [{"name": "http", "containerPort": WORKER_PORT}],
        **_probes(runtime, spans_nodes=spans_nodes),
    }
    if spec.prefill and runtime.transfer_port:
        container["ports"].append(dict(zip(("name", "containerPort"), runtime.transfer_port, strict=True)))
    if runtime.writes_to_root:
        container["securityContext"] = {"readOnlyRootFilesystem": False}
    layers = [
        {"spec": {"containers": [container]}},
        _shared_memory(runtime.shared_memory_gib(spec)),
        _files(runtime.files(deployment, options)),
        _compile_cache(deployment),
    ]
    pod: Object = reduce(merge, layers)
    return pod


def _options(deployment: ModelDeployment, weights: Weights) -> LaunchOptions:
    spec = deployment.spec
    _, transfer_port = runtime_of(spec).transfer_port or (None, None)
    # Neither user can write to what the other has made.
    user = "root" if spec.engine.transfer and spec.engine.transfer.rdma_resource else "user"
    return LaunchOptions(
        revision(deployment),
        weights,
        Path(SCRATCH, "snapshots"),
        host=f"$({_ADDRESS})",
        port=WORKER_PORT,
        threads=f"$({_CPUS})",
        token=f"$({TOKEN_VARIABLE})",
        transfer_port=transfer_port,
        drain_s=spec.rollout.drain_s,
        files_dir=Path(_FILES),
        compile_dir=Path(_COMPILED, user) if compile_folder(deployment) else None,
    )


def _launcher(deployment: ModelDeployment, role: Role, runtime: Runtime) -> list[str]:
    pool = naming.name_of(deployment, role, revision(deployment))
    return [
        *("python3", "-m", "cairn_worker.launcher"),
        f"--nodes={deployment.spec.pool(role).nodes}",
        f"--ordinal=$({_ORDINAL})",
        f"--peers={pool}-{{}}.{naming.peer_service_name(deployment)}",
        f"--address=$({_ADDRESS})",
        f"--port={_LAUNCHER_PORT}",
        f"--engine-port={WORKER_PORT}",
        *([] if runtime.needs_ray else ["--no-ray", f"--engine-path={runtime.health_path}"]),
        *([f"--before-stop={script}"] if (script := runtime.before_stop(deployment.spec, role, WORKER_PORT)) else []),
        "--",
    ]


def _probes(runtime: Runtime, *, spans_nodes: bool) -> Object:
    path, port = ("/health", _LAUNCHER_PORT) if spans_nodes else (runtime.health_path, WORKER_PORT)
    health = {"httpGet": {"path": path, "port": port}} if path else {"tcpSocket": {"port": port}}
    probe = health | {"periodSeconds": _PROBE_S, "timeoutSeconds": 10}
    liveness: Object = probe | {"periodSeconds": 10, "failureThreshold": 12}
    if runtime.liveness_probe and not spans_nodes:
        path, timeout_s = runtime.liveness_probe
        liveness |= {"httpGet": {"path": path, "port": port}, "timeoutSeconds": timeout_s}
    return {
        "startupProbe": probe | {"failureThreshold": STARTUP_S // _PROBE_S},
        "readinessProbe": probe,
        "livenessProbe": liveness,
    }


def _shared_memory(size_gib: int) -> Object:
    volume = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{size_gib}Gi"}}
    return _mounted({"name": "shm", "mountPath": "/dev/shm"}, volume) if size_gib else {}


def _files(texts: dict[str, str]) -> Object:
    """Each is an annotation, so it lives and goes with its revision's pods."""
    if not texts:
        return {}
    items = [
        {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{naming.FILE}{name}']"}} for name in texts
    ]
    pod = _mounted({"name": "files", "mountPath": _FILES}, {"name": "files", "downwardAPI": {"items": items}})
    return pod | {"metadata": {"annotations": {naming.FILE + name: text for name, text in texts.items()}}}


def _compile_cache(deployment: ModelDeployment) -> Object:
    """The one folder of the claim that a worker may write to."""
    folder = compile_folder(deployment)
    return _mounted({"name": "models", "mountPath": _COMPILED, "subPath": str(folder)}) if folder else {}


def _mounted(mount: Object, *volumes: Object) -> Object:
    return {"spec": {"containers": [{"name": WORKER_CONTAINER, "volumeMounts": [mount]}], "volumes": list(volumes)}}


def _from_pod(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
