"""The `cairn-kernels` command."""

import argparse
import sys

import torch
import triton

from cairn_kernels import bench, catalog
from cairn_kernels.precompile import SHARED_MEMORY_BYTES, precompile
from cairn_kernels.refusal import Refusal


def main() -> None:
    options = _parser().parse_args()
    names = options.kernel or list(catalog.PROOFS)
    if triton.knobs.runtime.interpret:
        sys.exit(f"cairn-kernels {options.command} needs Triton's compiler. Unset TRITON_INTERPRET.")
    if options.command != "compile" and not torch.cuda.is_available():
        sys.exit(f"cairn-kernels {options.command} needs an NVIDIA GPU, and torch {torch.__version__} finds none.")
    try:
        if options.command == "compile":
            _compile(names, options.sm)
        elif options.command == "check":
            _check(names)
        else:
            _bench(names)
    except Refusal as refusal:
        sys.exit(str(refusal))


def _parser() -> argparse.ArgumentParser:
    kernels = argparse.ArgumentParser(add_help=False)
    kernels.add_argument("--kernel", action="append", choices=catalog.PROOFS, help="only this one; the flag repeats")
    parser = argparse.ArgumentParser("cairn-kernels", description="Triton kernels for DeepSeek-V4-Flash.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", parents=[kernels], help="compare each kernel with its reference, on this GPU")
    commands.add_parser("bench", parents=[kernels], help="time each kernel beside its baseline, on this GPU")
    compile_ = commands.add_parser("compile", parents=[kernels], help="fill Triton's cache, with no GPU")
    compile_.add_argument("--sm", action="append", type=int, choices=SHARED_MEMORY_BYTES, required=True, help="repeats")
    return parser


def _compile(names: list[str], architectures: list[int]) -> None:
    for architecture in architectures:
        for name in names:
            shared = [variant.metadata.shared for variant in precompile(name, architecture)]
            print(f"sm_{architecture} {name}: {len(shared)} compiled, with up to {max(shared)} bytes of shared memory")


def _check(names: list[str]) -> None:
    for name in names:
        catalog.check(name, "cuda")
        print(f"{name} matches its reference on {torch.cuda.get_device_name()}")


def _bench(names: list[str]) -> None:
    print(f"{torch.cuda.get_device_name()}.")
    for line in bench.report(names, "cuda", bench.replay_s):
        print(line, flush=True)
