"""`cairn doctor` on one machine. The programs that need a GPU are stand-ins."""

import shlex

import pytest

from cairn_cli.doctor.kernels import time_kernels
from cairn_cli.processes import free_ports
from tests.rigs.doctor import DENSE, doctor, model_folder
from tests.rigs.kube import model_deployment
from tests.rigs.scripted_model import SMOLLM2
from tests.rigs.services import cairn_up, key_of, manifest, team

TABLE = """\
| Kernel | Workload | Cairn, µs | Share of bandwidth | Baseline | Baseline, µs | Speed-up |
|---|---|---|---|---|---|---|
| indexer | decode | 10.0 | 50% | vLLM | 20.0 | 2.00 |
| router-gemm | decode | 4.0 | 20% | vLLM | 3.0 | 0.75 |"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a stand-in to the only folder on PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(name, out="", error="", status=0):
        path = folder / name
        path.write_text(f"#!/bin/sh\necho {shlex.quote(out)}\necho {shlex.quote(error)} >&2\nexit {status}\n")
        path.chmod(0o755)
        return str(path)

    return write


def cards(count, driver="580.95.05"):
    return "\n".join(f"{number}, GPU-{number}, NVIDIA H100, 81920, {driver}, 9.0" for number in range(count))


def test_a_model_fits_on_two_cards_and_not_on_one(tmp_path, program):
    program("nvidia-smi", cards(2))
    program("vllm")
    # The second form of the weights is not counted, and the language model's settings are nested.
    source = model_folder(tmp_path / "m", {"text_config": DENSE}, **{"model-1": 50, "model-2": 50, "consolidated": 100})
    two = doctor(tmp_path, documents=[model_deployment("m", model={"source": source}, decode={"gpus": 2})])
    assert (two.status, two.said("failed")) == (0, {})
    assert "## This machine (for a cluster, add --cluster)" in two.terminal
    assert "2 x NVIDIA H100, 81920 MiB" in two.said("note")["cards"]
    assert "100.0 GiB of 144.0 GiB" in two.said("passed")["weights"]
    assert "131,072 tokens takes about 16.0 GiB" in two.said("passed")["context"]
    assert two.said("passed")["driver"] == "580.95.05."

    program("nvidia-smi", cards(2, "570.1"))
    one = doctor(tmp_path, documents=[model_deployment("m", model={"source": source}, decode={"replicas": 3})])
    assert (one.status, set(one.said("failed"))) == (1, {"weights", "cards"})
    assert one.said("failed")["cards"] == "The workers need 3, and this machine has 2."
    assert "580 or later" in one.said("warning")["driver"]


def test_a_broken_driver_a_missing_engine_and_missing_weights_are_each_named(tmp_path, program):
    program("nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch", status=18)
    ran = doctor(tmp_path, documents=[model_deployment("m", model={"source": f"file://{tmp_path}/gone"})])
    assert ran.status == 1
    assert "version mismatch" in ran.said("note")["cards"]
    assert "no `vllm` command" in ran.said("failed")["cairn up"]
    assert "gone: it does not exist" in ran.said("failed")["weights"]


def test_a_model_on_the_hub_is_weighed_with_no_download_of_its_weights(tmp_path, program):
    document = model_deployment(
        "m", model={"source": f"hf://{SMOLLM2}", "contextLength": 8192}, engine={"type": "llamacpp"}
    )
    ran = doctor(tmp_path, documents=[document], HF_HOME=str(tmp_path / "hub"))
    assert "They take 257 MiB" in ran.said("passed")["weights"]
    assert "8,192 tokens takes about 180 MiB" in ran.said("passed")["context"]
    assert list(tmp_path.glob("hub/**/*.safetensors")) == []


def test_with_no_kubectl_the_machine_does_not_stand_in_for_the_cluster(tmp_path, program):
    ran = doctor(tmp_path, "--cluster", documents=[model_deployment("m")])
    assert (ran.status, ran.said("failed")) == (1, {"cluster": "There is no `kubectl` command on PATH."})
    assert "This machine" not in ran.report


def test_an_endpoint_that_is_down_fails(tmp_path, program):
    ran = doctor(tmp_path, "--url", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert ran.status == 1
    assert "Cannot connect" in ran.said("failed")["endpoint"]


BAD_MEMORY = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"memory": "64 gigs"}}}]}}


@pytest.mark.parametrize(
    ("flags", "spec", "cause"),
    [
        (["gone.yaml"], None, "gone.yaml: No such file"),
        (["-n", "a"], None, "--namespace needs --cluster"),
        (["--model", "m"], None, "--model needs --url"),
        (["--report", "file.yaml"], {}, "would overwrite FILE"),
        ([], {"podTemplate": BAD_MEMORY}, "memory: '64 gigs' is not a quantity"),
    ],
)
def test_bad_input_is_named(tmp_path, program, flags, spec, cause):
    ran = doctor(tmp_path, *flags, documents=[] if spec is None else [model_deployment("m", **spec)])
    assert (ran.status, ran.report) == (2, "")
    assert cause in ran.terminal


@pytest.mark.parametrize(
    ("out", "error", "outcome", "words"),
    [
        (TABLE.replace("0.75", "1.10"), "", "passed", "none is slower"),
        (TABLE, "", "warning", "workload: router-gemm."),
        (TABLE, "Traceback\nAssertionError: not close\ncommand terminated with exit code 1", "failed", "not close"),
        ("", "Traceback\ntorch.OutOfMemoryError: CUDA out of memory", "unknown", "out of memory"),
        ("", "python3: No module named cairn_kernels", "unknown", "No module named"),
    ],
)
def test_the_kernels_benchmark_is_judged(program, out, error, outcome, words):
    finding = time_kernels([program("cairn-kernels", out, error, status=int(bool(error)))])
    assert (finding.outcome, finding.table) == (outcome, out)
    assert words in finding.detail


@pytest.fixture(scope="module")
def served():
    engine = {"type": "llamacpp", "env": [{"name": "PROXY_PASSWORD", "value": "a-value-in-the-environment"}]}
    pools = {"prefill": {"replicas": 1, "minTokens": 100}, "decode": {"replicas": 1}}
    documents = [manifest(model={"contextLength": 4096}, engine=engine, **pools), *team("a", key_of("a"))]
    with cairn_up(*documents) as up:
        yield up, documents


@pytest.mark.slow
def test_a_running_model_is_tried_and_the_report_has_no_key_or_prompt(served, tmp_path, program):
    up, documents = served
    program("nvidia-smi", cards(1))
    program("cairn-kernels", f"It printed {key_of('a')} and {up.admin_key}.\n{TABLE}")
    ran = doctor(tmp_path, "--url", up.url, "--token-limit=5000", documents=documents, CAIRN_API_KEY=up.admin_key)
    # The scripted model recalls nothing.
    assert (ran.status, set(ran.said("failed"))) == (1, {"check recall"})
    assert {"workers", "check policy", "transfer", "weights", "cairn up"} <= set(ran.said("passed"))
    assert "tokens moved in" in ran.said("passed")["transfer"]
    assert "a session's total wait" in ran.report
    assert f"It printed [hidden] and [hidden].\n{TABLE}" in ran.report
    private = [key_of("a"), up.admin_key, up.worker_token, "a-value-in-the-environment", "Dublin", "Say hello"]
    assert [text for text in private if text in ran.report + ran.terminal] == []


@pytest.mark.slow
def test_a_wrong_key_or_model_is_named(served, tmp_path, program):
    up, _ = served
    ran = doctor(tmp_path, "--url", up.url, CAIRN_API_KEY="not-the-right-key")
    assert "read from CAIRN_API_KEY" in ran.said("failed")["endpoint"]
    ran = doctor(tmp_path, "--url", up.url, "--model=other", CAIRN_API_KEY=key_of("a"))
    assert ran.said("failed") == {"endpoint": "It does not serve other, but: scripted."}
