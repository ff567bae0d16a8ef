"""Compiling for a GPU that is not there, into Triton's own cache."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.cache import FileCacheManager

from cairn_kernels.catalog import PROOFS
from cairn_kernels.proof import draw
from cairn_kernels.refusal import Refusal

SHARED_MEMORY_BYTES = {90: 232_448, 100: 232_448, 120: 101_376}
"""The most that one program may have, by architecture."""


def precompile(name: str, architecture: int) -> list[CompiledKernel]:
    """Every variant that the kernel's edge cases launch."""
    pretend(architecture)
    variants = [function.preload(specialization) for specialization, function in _launches(name).items()]
    for variant in variants:
        if (needed := variant.metadata.shared) > (most := SHARED_MEMORY_BYTES[architecture]):
            raise Refusal(name, f"it needs {needed} bytes of shared memory, and sm_{architecture} has {most}")
    return variants


def adopt_from_image() -> None:
    if compiled := os.environ.get("CAIRN_KERNELS_COMPILED"):
        adopt(Path(compiled))


def adopt(compiled: Path) -> None:
    """Points Triton's cache, which it writes to, at the entries of one that may be read-only."""
    for index in compiled.glob("*/__grp__*"):
        FileCacheManager(index.parent.name).put(index.read_text(), index.name)


def pretend(architecture: int) -> None:
    """The process can launch nothing afterwards."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            # Triton keeps a target for each device.
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: None,
        )
    )


def _launches(name: str) -> dict[str, triton.JITFunction]:
    """Triton itself specialises each launch, so the hints and the cache's keys are those of a real one.

    The tensors hold no data. So this also fails if the host waits for a value, which a CUDA graph forbids.
    """
    launches = {}

    def note_and_skip(*, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        launches[compile["specialization_data"]] = fn.jit_function
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note_and_skip
        for case in PROOFS[name].edges.values():
            PROOFS[name].kernel(*draw(case, "meta"))
    return launches
