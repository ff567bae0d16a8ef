"""Triton's compiler, with no GPU. It runs in other processes, since this one may have the interpreter."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from cairn_kernels.catalog import PROOFS

DOCKERFILE = Path(__file__).parents[2] / "images" / "vllm.Dockerfile"
SHARED_MEMORY_BYTES = {90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
FUNCTIONS = {"_attend", "_merge", "_score", "_keep_best", "_multiply", "_route"}
OPERAND_TYPES = {"_attend": "bf16|kind::f16", "_score": "e4m3|kind::f8f6f4", "_multiply": "bf16|kind::f16"}

# Takes Triton's own way to a launch, short of the launch itself, and prints whether each variant was in the cache.
WARM_UP = """
import functools, pathlib, sys, triton
from cairn_kernels.precompile import PROOFS, adopt, draw, pretend
pretend(int(sys.argv[2]))
adopt(pathlib.Path(sys.argv[1]))
triton.JITFunction.__getitem__ = lambda function, grid: functools.partial(function.warmup, grid=grid)
triton.knobs.compilation.listener = lambda *, cache_hit, **_: print(cache_hit)
for proof in PROOFS.values():
    for case in proof.workloads.values():
        proof.kernel(*draw(case, "meta"))
"""


def python(*arguments, **environment):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""} | environment
    return subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    @cache
    def folder_for(flags):
        folder = tmp_path_factory.mktemp("compiled")
        result = python("-m", "cairn_kernels", "compile", *flags.split(), TRITON_CACHE_DIR=str(folder))
        assert result.returncode == 0, result.stderr
        assert len(result.stdout.splitlines()) == len(PROOFS) * flags.count("--sm")
        return folder

    return folder_for


@pytest.mark.parametrize("architecture", [90, 100, pytest.param(120, marks=pytest.mark.smoke)])
def test_every_variant_fits_the_card_and_multiplies_on_tensor_cores(architecture, compiled):
    cubins = list(compiled(f"--sm {architecture}").glob("*/*.cubin"))
    assert {cubin.stem for cubin in cubins} == FUNCTIONS
    for cubin in cubins:
        ptx = cubin.with_suffix(".ptx").read_text()
        assert f".target sm_{architecture}" in ptx
        assert json.loads(cubin.with_suffix(".json").read_text())["shared"] <= SHARED_MEMORY_BYTES[architecture]
        if types := OPERAND_TYPES.get(cubin.stem):
            assert re.search(rf"(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*({types})", ptx), cubin.stem


@pytest.mark.parametrize("architecture", ["100", "120"])
def test_the_images_cache_serves_other_shapes_with_no_compiling(architecture, compiled, tmp_path):
    (flags,) = re.findall(r"python3 -m cairn_kernels compile (.*)", DOCKERFILE.read_text())
    result = python("-c", WARM_UP, compiled(flags), architecture, TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {"True"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench"], "cairn-kernels bench needs an NVIDIA GPU"),
        (["check", "--kernel=softmax"], "invalid choice: 'softmax'"),
        (["compile", "--sm=80"], "invalid choice"),
    ],
)
def test_the_command_says_what_is_wrong(arguments, message):
    result = python("-m", "cairn_kernels", *arguments)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr
