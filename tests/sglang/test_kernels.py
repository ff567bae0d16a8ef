"""The kernels' plug-in, in real SGLang. It is installed beside SGLang's environment, which other tests need bare."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import requests

from cairn_cli.processes import free_ports
from tests.rigs.services import ROOT, service
from tests.rigs.sglang.servers import MODELS, SGLANG, STARTUP_S

# The rig's command sets PYTHONPATH itself.
ON_A_CPU = """
    --device=cpu --attention-backend=torch_native --dtype=float32 --max-total-tokens=4096 --max-running-requests=4
    --sleep-on-idle
"""
# Lets a Llama on a CPU pass for a model that has the kernel. The kernel's check does run, in the interpreter.
PRETENCE = """
from types import SimpleNamespace

def register():
    from cairn_kernels.sglang import requirements, startup

    requirements.vet_runner = lambda name, runner: None
    startup.adapter = lambda name: SimpleNamespace(swap=lambda: None, layers=lambda runner: [runner.model])
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    install = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}"]
    subprocess.run([*install, "--no-deps", ROOT / "kernels"], check=True)
    subprocess.run([*install, "--constraint", ROOT / "kernels" / "constraints.txt", "pytest"], check=True)
    return folder


def python(path, *arguments):
    return ["env", f"PYTHONPATH={path}", SGLANG, "python", *arguments]


@contextmanager
def serving(path, *flags, **environment):
    [port] = free_ports(1)
    flags = [f"--model-path={MODELS / 'dense'}", f"--port={port}", *ON_A_CPU.split(), *flags]
    command = ["setsid", *python(path, "-m", "cairn_kernels.sglang", "serve", *flags)]
    with service(command, port, environment={"CAIRN_KERNELS": "router-gemm"} | environment) as server:
        try:
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)


def output_of_a_failure(server):
    assert server.process.wait(STARTUP_S), server.output
    assert "Uvicorn running" not in server.output
    return server.output


@pytest.mark.smoke
def test_sglang_finds_the_plug_in_whose_refusal_stops_the_server(installed):
    reason = "The kernel router-gemm cannot be used: it needs an NVIDIA GPU, and SGLang is running on the cpu platform."
    with serving(installed) as server:
        assert reason in output_of_a_failure(server)


def test_a_scheduler_that_did_not_load_the_plug_in_stops_the_server(installed):
    with serving(installed, SGLANG_PLUGINS="cpu_rig") as server:
        assert "router-gemm cannot be used: a scheduler started without it" in output_of_a_failure(server)


@pytest.mark.parametrize(
    ("flags", "names", "reason"),
    [(["--use-ray"], "indexer", "remove --use-ray."), ([], "", "Set CAIRN_KERNELS on every node.")],
    ids=["Ray", "no names"],
)
def test_the_command_starts_no_scheduler_that_it_could_not_check(flags, names, reason, installed):
    with serving(installed, *flags, CAIRN_KERNELS=names) as server:
        assert reason in output_of_a_failure(server)


@pytest.mark.parametrize("ranks", [1, 2], ids=["one scheduler", "data parallel"])
def test_the_server_is_ready_once_every_scheduler_has_proved_the_kernel(ranks, installed, tmp_path):
    (tmp_path / "pretence.py").write_text(PRETENCE)
    (metadata := tmp_path / "pretence-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: pretence\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\npretence = pretence:register\n")
    # Left alone, SGLang wants a NUMA node for each rank.
    cores = "|".join([",".join(map(str, os.sched_getaffinity(0)))] * ranks)
    environment = {"TRITON_INTERPRET": "1", "SGLANG_CPU_OMP_THREADS_BIND": cores}
    with serving(f"{installed}:{tmp_path}", f"--dp-size={ranks}", **environment) as server:
        server.wait_for("/ready", STARTUP_S)
        assert server.output.count("The kernel router-gemm matches its reference") == ranks
        assert requests.get(f"{server.url}/server_info").json()["cairn_kernels"] == ["router-gemm"]


def test_the_swaps_and_the_layers_inside_sglang(installed):
    command = python(installed, "-m", "pytest", "--tb=short", "kernels/tests/in_sglang")
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=STARTUP_S)
    assert result.returncode == 0, result.stdout + result.stderr
