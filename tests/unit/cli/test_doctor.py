"""The doctor's sums and verdicts."""

import io

import pytest

from cairn_bench.check.findings import Finding as Probe
from cairn_bench.check.questions import quoted
from cairn_cli.doctor.claims import judge_claim
from cairn_cli.doctor.fit import ModelFiles, cache_bytes, judge_fit
from cairn_cli.doctor.host import visible_cards
from cairn_cli.doctor.needs import Needs, needs_of
from cairn_cli.doctor.nodes import device_bytes
from cairn_cli.doctor.report import CannotTell, Finding, Report
from cairn_cli.doctor.serving import from_check, judge_transfer
from cairn_crds.model_deployment import ModelDeployment
from cairn_store.requests import Phases, RequestRecord
from tests.rigs.doctor import DENSE, GIB
from tests.rigs.kube import model_deployment

LATENT = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}


def needs(*flags, **spec):
    """The flags are added to the pod, so that they need not be ones that a resource may set."""
    found = needs_of(ModelDeployment.model_validate(model_deployment("m", **spec)), "decode")
    found.pod["containers"][0]["command"] += flags
    return found


@pytest.mark.parametrize(
    ("config", "tensor", "expected"),
    [
        (DENSE, 1, 1000 * 128 * 1024),
        (DENSE, 8, 1000 * 128 * 1024),
        (DENSE, 16, 1000 * 256 * 1024),
        (DENSE | {"sliding_window": 128, "use_sliding_window": False}, 1, 1000 * 128 * 1024),
        (DENSE | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}, 1, 1128 * 4096),
        (DENSE | {"mamba_ssm_dtype": "float32", "layer_types": ["linear_attention", "full_attention"]}, 1, 1000 * 4096),
        (LATENT, 1, 1000 * 70_272),
        (LATENT, 4, 4000 * 70_272),
    ],
)
def test_a_cache_s_size_follows_the_layers_and_the_copies_of_heads(config, tensor, expected):
    assert cache_bytes(config, 1000, 2, tensor) == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DENSE | {"compress_ratios": [4, 128]}, "has compress_ratios"),
        (DENSE | {"global_head_dim": 512, "layer_types": ["full_attention"]}, "has global_head_dim"),
        (DENSE | {"sliding_window": 1024}, "has sliding_window"),
        (DENSE | {"hybrid_override_pattern": "M-M*"}, "has hybrid_override_pattern"),
        (DENSE | {"layer_types": ["conv"]}, "type conv"),
        (DENSE | {"num_key_value_heads": [8, 4]}, "plain numbers"),
        ({"n_layer": 12}, "has no num_attention_heads"),
    ],
)
def test_a_cache_that_is_not_understood_gets_no_figure(config, cause):
    with pytest.raises(CannotTell, match=cause):
        cache_bytes(config, 1000, 2, 1)


@pytest.mark.parametrize(
    ("pool", "gib", "config", "expected"),
    [
        # A card has 72 GiB for the engine, and the context takes 16.
        (needs(), 50, DENSE, ["passed", "passed"]),
        (needs(), 55, DENSE, ["passed", "warning"]),
        (needs(), 60, DENSE, ["passed", "failed"]),
        (needs("--kv-cache-dtype", "fp8"), 60, DENSE, ["passed", "passed"]),
        (needs("--gpu_memory_utilization=0.98"), 60, DENSE, ["passed", "passed"]),
        (needs(model={"source": "hf://a/b", "contextLength": 8192}), 60, DENSE, ["passed", "passed"]),
        (needs("--max-model-len=auto"), 60, DENSE, ["passed", "unknown"]),
        (needs(), 60, {}, ["passed", "unknown"]),
        (needs(), 100, DENSE, ["failed"]),
        (needs("--quantization=fp8"), 100, DENSE, ["unknown"]),
        (needs(), 100, DENSE | {"dtype": "float32"}, ["unknown"]),
        (needs(decode={"gpus": 1, "nodes": 2}), 100, DENSE, ["passed", "passed"]),
        (needs("--data-parallel-size=2", decode={"gpus": 2}), 100, DENSE, ["failed"]),
        (needs("--data-parallel-size=2", decode={"gpus": 2}), 60, DENSE, ["passed", "failed"]),
        (needs("--data-parallel-size=2", decode={"gpus": 2}), 100, DENSE | {"num_experts": 64}, ["unknown"]),
    ],
)
def test_the_weights_and_then_the_context_are_weighed(pool, gib, config, expected):
    assert [one.outcome for one in judge_fit(pool, ModelFiles(gib * GIB, config), 80 * GIB)] == expected


@pytest.mark.parametrize(
    ("resource", "gib"), [("nvidia.com/gpu", 80), ("nvidia.com/gpu.shared", 80), ("nvidia.com/mig-1g.10gb", 10)]
)
def test_a_card_s_memory_is_that_of_the_resource_that_the_pod_asks_for(resource, gib):
    resources = {"nvidia.com/rdma_shared_device_a": 1, resource: 2}
    pool = Needs(needs().deployment, "decode", {}, resources, 1, 1, 0, None)
    labels = {"nvidia.com/gpu.memory": "81920", "nvidia.com/mig-1g.10gb.memory": "10240"}
    node = {"metadata": {"labels": labels}, "spec": {}, "status": {"allocatable": dict.fromkeys(resources, "2")}}
    assert (pool.gpus, device_bytes(pool, [node])) == (2, gib * GIB)


@pytest.mark.parametrize(
    ("mode", "phase", "pods", "gib", "expected"),
    [
        ("ReadWriteMany", "Bound", 2, 10, "passed"),
        ("ReadWriteMany", "Bound", 2, 11, "failed"),
        ("ReadWriteMany", "Lost", 2, 1, "failed"),
        ("ReadWriteOnce", "Bound", 1, 1, "passed"),
        ("ReadWriteOnce", "Bound", 2, 1, "warning"),
        ("ReadWriteOncePod", "Bound", 2, 1, "failed"),
    ],
)
def test_a_claim_must_hold_the_weights_and_reach_every_pod(mode, phase, pods, gib, expected):
    claim = {"spec": {"accessModes": [mode]}, "status": {"phase": phase, "capacity": {"storage": "10Gi"}}}
    assert judge_claim("weights", claim, [], pods, gib * GIB).outcome == expected


@pytest.mark.parametrize(("visible", "numbers"), [(None, "01"), ("", ""), ("1", "1"), ("GPU-b, 0", "10"), ("-1", "")])
def test_only_visible_cards_count(visible, numbers):
    listing = "0, GPU-aa, NVIDIA B200, 183359, 580.95.05, 10.0\n1, GPU-bb, NVIDIA B200, 183359, 580.95.05, 10.0\n"
    assert "".join(card.number for card in visible_cards(listing, visible)) == numbers


@pytest.mark.parametrize(
    ("tokens", "seconds", "expected"), [(8000, 0.1, "passed"), (8000, 9.0, "warning"), (0, 0.0, "unknown")]
)
def test_a_transfer_should_be_quicker_than_computing(tokens, seconds, expected):
    record = RequestRecord(
        "id", 0, "t", "m", 200, transferred_tokens=tokens, seconds=Phases(transfer=seconds, prefill=1)
    )
    assert judge_transfer(record).outcome == expected


@pytest.mark.parametrize("reply", ["a plan", "it's a plan", 'the "plan"', 'it\'s the "plan"\n\\'])
def test_the_replies_that_the_check_quotes_are_left_out(reply):
    probe = Probe("cached", "failed", f"The turn's noise is 0.1. It said {quoted(reply)}, and cold {quoted(reply)}.")
    assert from_check(probe).detail == "The turn's noise is 0.1. It said [text], and cold [text]."


def test_a_secret_is_hidden_wherever_it_comes_from():
    file = io.StringIO()
    Report(file, ["a-long-secret\n", "", "1"]).add(Finding("t", "failed", "1 a-long-secret", "| a-long-secret |"))
    assert file.getvalue() == "- failed  t: 1 [hidden]\n\n| [hidden] |\n\n"
