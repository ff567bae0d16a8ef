"""The llama.cpp worker's command line, as a pure function of the resource."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_worker.revision import revision
from cairn_worker.weights import Weights

DEFAULT_CONTEXT_TOKENS = 32768
DEFAULT_CAPACITY_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Site:
    """What depends on where the worker runs."""

    weights: Weights
    store_dir: Path
    host: str
    port: int
    threads: int | str
    """A number, or a variable that the kubelet fills in."""
    drain_s: int = 0


@dataclass(frozen=True)
class Settings:
    weights: Weights
    store_dir: Path
    host: str
    port: int
    threads: int
    drain_s: int
    served_name: str
    revision: str
    context_length: int
    capacity_bytes: int
    ttl_s: float
    chat_template: str
    parallel: int
    gpu_layers: int


def worker_arguments(deployment: ModelDeployment, role: Role, site: Site) -> list[str]:
    """What follows `python -m cairn_worker`."""
    spec = deployment.spec
    capacity = spec.checkpoints.capacity_bytes
    return [
        *site.weights.flags,
        f"--served-name={deployment.served_name}",
        f"--revision={revision(deployment)}",
        f"--context-length={spec.model.context_length or DEFAULT_CONTEXT_TOKENS}",
        f"--capacity-bytes={DEFAULT_CAPACITY_BYTES if capacity is None else capacity}",
        f"--ttl-s={spec.checkpoints.ttl_s}",
        *([f"--chat-template={spec.model.chat_template}"] if spec.model.chat_template else []),
        f"--store-dir={site.store_dir}",
        f"--host={site.host}",
        f"--port={site.port}",
        f"--drain-s={site.drain_s}",
        f"--threads={site.threads}",
        *spec.engine.args,
        *spec.pool(role).args,
    ]


def parse_settings(arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(prog="python -m cairn_worker", allow_abbrev=False)
    Weights.add_flags(parser)
    for flag in ("--served-name", "--revision", "--host"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--chat-template", default="")
    for flag in ("--port", "--context-length", "--capacity-bytes", "--drain-s"):
        parser.add_argument(flag, required=True, type=int)
    parser.add_argument("--store-dir", required=True, type=Path)
    parser.add_argument("--ttl-s", required=True, type=float)
    # The user's flags, spelled as llama-server spells them.
    parser.add_argument("--parallel", "-np", type=int, default=4)
    parser.add_argument("--threads", "-t", type=int, default=1)
    parser.add_argument("--gpu-layers", "--n-gpu-layers", "-ngl", type=int, default=-1)
    given = vars(parser.parse_args(arguments))
    return Settings(Weights.parsed(given), **given)
