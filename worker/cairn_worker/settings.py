"""The llama.cpp worker's settings, from the command line that cairn_engines.llamacpp.runtime writes."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cairn_engines.weights import Weights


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
    task: str
    parallel: int
    gpu_layers: int


def parse_settings(arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(prog="python -m cairn_worker", allow_abbrev=False)
    Weights.add_flags(parser)
    for flag in ("--served-name", "--revision", "--host"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--chat-template", default="")
    parser.add_argument("--task", default="generate")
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
