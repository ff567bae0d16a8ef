"""How an engine's worker is started, in a pod or under `cairn up`. Pure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cairn_crds.model_deployment import ModelDeployment, ModelDeploymentSpec, Role
from cairn_engines.weights import Weights

STARTUP_S = 3600
KERNELS_VARIABLE = "CAIRN_KERNELS"
NODE_RANK, HEAD_HOST = "{node-rank}", "{head-host}"
"""Cairn's launcher fills these into the command of an engine that joins its nodes itself."""


@dataclass(frozen=True)
class LaunchOptions:
    """What depends on where the worker runs. In a pod, a text may be a variable that the kubelet fills in."""

    revision: str
    weights: Weights
    store_dir: Path
    host: str
    port: int
    threads: int | str
    token: str = ""
    transfer_port: int | None = None
    drain_s: int = 0
    files_dir: Path = Path()
    """Where `Runtime.files` are put."""
    files_are_private: bool = False
    """Only the worker's user can read them, so they may hold the token."""
    compile_dir: Path | None = None
    """A folder that outlasts the worker, for what the engine compiles."""


class Runtime(ABC):
    type: str
    """Its `spec.engine.type`. Its image is cairn-TYPE."""
    executable: str | None = None
    """The program that must be on PATH. None if the command is `python3 -m` and a module of Cairn's."""
    loads_gguf = False
    """Otherwise it loads a Hugging Face repository, which it can download itself."""
    health_path: str | None = None
    """Without one, a worker is ready once it listens."""
    liveness_probe: tuple[str, int] | None = None
    """The path, and the seconds that it may take, if `health_path` would not show a stuck engine."""
    transfer_port: tuple[str, int] | None = None
    """The name and number of a pod's port for KV transfers, if they do not go over HTTP."""
    pairs = False
    """With a prefill pool, neither a prefill nor a decode worker can serve alone."""
    needs_ray = False
    """With `nodes` above 1, its command runs on the head of a Ray cluster. Otherwise it runs in every pod."""
    writes_to_root = False
    refuses_while_stopping = False
    """After SIGTERM it accepts no request, so its peers must fetch its KV cache before that."""
    error_lines = ""
    """A pattern for the log lines that say why it exited."""

    @abstractmethod
    def command(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> list[str]: ...

    @abstractmethod
    def restart_settings(self, spec: ModelDeploymentSpec) -> list[object]:
        """What its command takes from the parts of the spec that revision.py leaves out."""

    def environment(self, deployment: ModelDeployment, role: Role, options: LaunchOptions) -> dict[str, str]:
        return {}

    def shared_memory_gib(self, spec: ModelDeploymentSpec) -> int:
        return 0

    def files(self, deployment: ModelDeployment, options: LaunchOptions) -> dict[str, str]:
        """The text of each file that its command reads, by name."""
        return {}

    def wrapper(self, spec: ModelDeploymentSpec) -> list[str]:
        """What goes before `command`, and runs it, if that depends on the engine's release."""
        return []

    def before_stop(self, spec: ModelDeploymentSpec, role: Role, port: int) -> str:
        """For a worker that SIGTERM would not drain: Python, with no dependencies, that waits until it is idle."""
        return ""

    def host_memory_bytes(self, spec: ModelDeploymentSpec, role: Role) -> int:
        """What each pod keeps KV cache in."""
        return 0

    def is_paired(self, spec: ModelDeploymentSpec) -> bool:
        return self.pairs and spec.prefill is not None

    def needed_roles(self, spec: ModelDeploymentSpec) -> tuple[Role, ...]:
        """The pools without which no request is answered."""
        return spec.roles if self.is_paired(spec) else ("decode",)


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Those that are set. True stands for a flag with no value."""
    return [flag if value is True else f"{flag}={value}" for flag, value in values.items() if value]


def kernels_environment(spec: ModelDeploymentSpec) -> dict[str, str]:
    names = ",".join(kernel.name for kernel in spec.engine.kernels)
    return {KERNELS_VARIABLE: names} if names else {}
