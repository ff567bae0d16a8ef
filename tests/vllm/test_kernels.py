"""The kernels' plug-in, in real vLLM. It is installed beside vLLM's environment, which the other tests need bare."""

import os
import subprocess
import sys

import pytest

from cairn_cli.processes import free_ports
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.runtime import LaunchOptions
from cairn_engines.vllm.runtime import VllmRuntime
from cairn_engines.weights import Weights
from tests.rigs.services import ROOT
from tests.rigs.vllm.servers import BIN, STARTUP_S, TOKEN, vllm_manifest


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}"]
    subprocess.run([*install, "--no-deps", ROOT / "kernels"], check=True)
    subprocess.run([*install, "--constraint", ROOT / "kernels" / "constraints.txt", "pytest"], check=True)
    return {"PYTHONPATH": str(folder)}


def vllm(arguments, environment):
    command = [BIN / "vllm", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": STARTUP_S}
    return subprocess.run(command, env=os.environ | environment, cwd=ROOT, **options)


def serve_with_a_kernel(environment):
    resource = vllm_manifest("dense", prefill=None)
    resource["spec"]["engine"]["kernels"] = [{"name": "indexer"}]
    deployment = ModelDeployment.model_validate(resource)
    options, runtime = (
        LaunchOptions("", Weights.of(deployment.spec.model), None, "127.0.0.1", *free_ports(1), 1, TOKEN),
        VllmRuntime(),
    )
    return vllm(
        runtime.command(deployment, "decode", options)[1:],
        runtime.environment(deployment, "decode", options) | environment,
    )


@pytest.mark.smoke
def test_vllm_finds_the_plug_in_whose_refusal_is_its_last_line(installed):
    result = serve_with_a_kernel(installed)
    assert result.returncode == 1
    reason = "The kernel indexer cannot be used: it needs an NVIDIA GPU, and vLLM is running on the cpu platform."
    assert result.stdout.splitlines()[-1].endswith(reason)


def test_a_vllm_without_the_plug_in_does_not_serve_without_the_kernels():
    result = serve_with_a_kernel({})
    assert result.returncode
    assert "No module named 'cairn_kernels'" in result.stdout


def test_the_swaps_the_layers_and_the_references_inside_vllm(installed):
    result = vllm(["python", "-m", "pytest", "--tb=short", "kernels/tests/in_vllm"], installed)
    assert result.returncode == 0, result.stdout
