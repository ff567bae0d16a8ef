"""The worker's command line, as a pure function of the resource."""

import argparse
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import msgspec

from cairn_crds.model_deployment import ModelDeployment

DEFAULT_CONTEXT_TOKENS = 32768
DEFAULT_CAPACITY_BYTES = 4 * 2**30


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    """What depends on where the worker runs."""

    model_path: Path
    store_dir: Path
    host: str
    port: int
    threads: int


@dataclass(frozen=True)
class Settings(Site):
    served_name: str
    revision: str
    context_length: int
    capacity_bytes: int
    ttl_s: float
    parallel: int
    gpu_layers: int


def revision(deployment: ModelDeployment) -> str:
    """A digest of everything that restarts a worker."""
    spec = deployment.spec
    model = spec.model.model_dump(exclude={"aliases", "served_name"}, exclude_defaults=True)
    parts = [model, spec.engine.type, spec.engine.args, _flags_from_spec(deployment)]
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:10]


def worker_arguments(deployment: ModelDeployment, site: Site) -> list[str]:
    """What follows `python -m cairn_worker`."""
    check_engine(deployment)
    return [
        *_flags_from_spec(deployment),
        f"--revision={revision(deployment)}",
        f"--model-path={site.model_path}",
        f"--store-dir={site.store_dir}",
        f"--host={site.host}",
        f"--port={site.port}",
        f"--threads={site.threads}",
        *deployment.spec.engine.args,
    ]


def check_engine(deployment: ModelDeployment) -> None:
    engine = deployment.spec.engine
    if engine.type != "llamacpp":
        raise CommandError(
            f"spec.engine.type is {engine.type} (the default), which Cairn cannot start. "
            "Set it to llamacpp, or start the servers yourself and use `cairn route`."
        )
    _, unknown = _user_flags().parse_known_args(engine.args)
    if unknown:
        raise CommandError(
            f"spec.engine.args: {unknown[0]!r} is refused. The llama.cpp worker takes "
            "--parallel, --threads and --gpu-layers, each followed by a number; Cairn sets the rest."
        )


def parse_settings(arguments: Sequence[str]) -> Settings:
    parser = _user_flags()
    for flag in ("--served-name", "--revision", "--host"):
        parser.add_argument(flag, required=True)
    for flag in ("--model-path", "--store-dir"):
        parser.add_argument(flag, required=True, type=Path)
    for flag in ("--port", "--context-length", "--capacity-bytes"):
        parser.add_argument(flag, required=True, type=int)
    parser.add_argument("--ttl-s", required=True, type=float)
    return Settings(**vars(parser.parse_args(arguments)))


def _flags_from_spec(deployment: ModelDeployment) -> list[str]:
    spec = deployment.spec
    capacity = spec.checkpoints.capacity_bytes
    return [
        f"--served-name={deployment.served_name}",
        f"--context-length={spec.model.context_length or DEFAULT_CONTEXT_TOKENS}",
        f"--capacity-bytes={DEFAULT_CAPACITY_BYTES if capacity is None else capacity}",
        f"--ttl-s={spec.checkpoints.ttl_s}",
    ]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"spec.engine.args: {message}")


def _user_flags() -> _Parser:
    """The flags that `spec.engine.args` may hold, spelled as llama-server spells them."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--parallel", "-np", type=_count, default=4)
    parser.add_argument("--threads", "-t", type=_count, default=1)
    parser.add_argument("--gpu-layers", "--n-gpu-layers", "-ngl", type=int, default=-1)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 1 or more")
    return int(text)
