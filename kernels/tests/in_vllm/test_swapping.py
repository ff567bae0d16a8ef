from dataclasses import replace
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.models.deepseek_v4.nvidia.model import _select_dsv4_attn_cls
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker import gpu_worker

from cairn_kernels import plugin
from cairn_kernels.catalog import PROOFS
from cairn_kernels.plugin import worker
from cairn_kernels.refusal import Refusal


def platform(major, minor=0):
    return SimpleNamespace(is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(major, minor))


@pytest.fixture(autouse=True)
def termination_log(monkeypatch, tmp_path):
    monkeypatch.setattr("cairn_kernels.refusal._TERMINATION_LOG", path := tmp_path / "termination-log")
    path.touch()
    return path


@pytest.fixture
def start(config, build_layer, monkeypatch):
    """Our worker's `load_model`, over vLLM's real layers with no weights. Each check is cut to one case."""
    monkeypatch.setattr(worker, "current_platform", platform(12))
    # On a CPU the experts' own kernel would route.
    monkeypatch.setattr(MoERunner, "is_monolithic", False)
    for name, proof in PROOFS.items():
        monkeypatch.setitem(PROOFS, name, replace(proof, edges={"one token": proof.edges["one token"]}))

    def load_model(self):
        self.model_runner = SimpleNamespace(get_model=lambda: model)
        model = torch.nn.ModuleList(map(build_layer, range(3)))

    monkeypatch.setattr(gpu_worker.Worker, "load_model", load_model)

    def start(*names):
        monkeypatch.setenv("CAIRN_KERNELS", ",".join(names))
        started = object.__new__(resolve_obj_by_qualname(plugin.WORKER_CLASS))
        started.vllm_config, started.device = config, torch.device("cpu")
        started.load_model()
        return started.get_model()

    return start


@pytest.mark.parametrize("names", [tuple(PROOFS), *((name,) for name in PROOFS)], ids="+".join)
def test_vllms_selectors_return_our_classes_for_the_named_kernels_alone(names, start):
    hashed, ranked, _ = start(*names)
    built = [ranked.attn, ranked.attn.indexer.indexer_op, ranked.ffn.gate, ranked.ffn.experts.router]
    assert [type(layer).__module__.startswith("cairn_kernels") for layer in built] == [name in names for name in PROOFS]
    assert type(hashed.ffn.experts.router) is type(ranked.ffn.experts.router)


def test_the_selector_of_attention_keeps_vllms_class_on_sm_100(config, swapped, claim):
    assert _select_dsv4_attn_cls(config).__name__ == "CairnAttention"
    claim(10)
    assert _select_dsv4_attn_cls(config).__name__ == "DeepseekV4FlashMLAAttention"


def test_a_kernel_that_fails_its_check_stops_the_worker_and_kubernetes_is_told(start, termination_log, monkeypatch):
    proof = PROOFS["router-gemm"]
    monkeypatch.setitem(PROOFS, "router-gemm", replace(proof, kernel=lambda *given: proof.kernel(*given) * 1.01))
    with pytest.raises(Refusal, match="router-gemm cannot be used: it fails its check on cpu") as refusal:
        start("router-gemm")
    assert termination_log.read_text() == str(refusal.value)


def test_a_refusal_before_any_worker_starts_is_told_too(termination_log, monkeypatch):
    monkeypatch.setenv("CAIRN_KERNELS", "indexer")
    with pytest.raises(Refusal, match="it needs an NVIDIA GPU") as refusal:
        plugin.register()
    assert termination_log.read_text() == str(refusal.value)


@pytest.mark.parametrize("release", ["0.32.1", "0.37.0", "0.330.0", "dev"])
def test_another_release_of_vllm_stops_the_worker(release, start, monkeypatch):
    monkeypatch.setattr(worker, "__version__", release)
    with pytest.raises(Refusal, match=f"written for vLLM 0.33 to 0.36, and this is {release}"):
        start("router-gemm")


def test_the_benchmark_finds_a_baseline_in_vllm_for_each_kernel():
    from cairn_kernels.baselines import BASELINES

    assert BASELINES.keys() == PROOFS.keys()


def test_a_worker_that_the_names_did_not_reach_stops(start):
    with pytest.raises(RuntimeError, match="Set CAIRN_KERNELS on every node"):
        start()


def test_a_swap_that_vllm_passes_over_stops_the_worker(start, config, monkeypatch):
    monkeypatch.setattr(config.attention_config, "backend", AttentionBackendEnum.FLASHMLA_SPARSE_DSV4)
    with pytest.raises(Refusal, match="vLLM chose DeepseekV4FlashMLAAttention instead"):
        start("attention")


def test_experts_that_route_for_themselves_stop_the_worker(start, monkeypatch):
    monkeypatch.setattr(MoERunner, "is_monolithic", True)
    with pytest.raises(Refusal, match="choose another --moe-backend"):
        start("moe-routing")


@pytest.mark.parametrize(
    ("name", "field", "value", "reason"),
    [
        ("indexer", "model_type", "llama", "this model's type is llama"),
        ("indexer", "index_topk", 1024, "this model picks 1024 of 128"),
        ("indexer", "layer_types", ["sliding_attention"] * 3, "has no layer that would call it"),
        ("router-gemm", "n_routed_experts", 384, "this gate 4096 to 384"),
        ("moe-routing", "n_routed_experts", 384, "this model 6 of 384"),
    ],
)
def test_another_model_stops_the_worker(name, field, value, reason, start, config, monkeypatch):
    monkeypatch.setattr(config.model_config.hf_config, field, value)
    with pytest.raises(Refusal, match=reason):
        start(name)


@pytest.mark.parametrize(
    ("name", "capability", "reason"),
    [
        ("attention", 10, "it is for sm_120 only, and this GPU is sm_100"),
        ("indexer", 8, "it is for Hopper and Blackwell, and this GPU is sm_80"),
        ("softmax", 12, f"there is no such kernel; choose from {', '.join(PROOFS)}"),
    ],
)
def test_another_gpu_or_name_is_refused(name, capability, reason):
    with pytest.raises(Refusal, match=reason):
        plugin.vet(name, platform(capability))


def test_the_entry_point_makes_vllm_use_our_worker_only_if_a_kernel_is_named(flash, claim, monkeypatch):
    def worker_class(given):
        monkeypatch.setattr(flash.parallel_config, "worker_cls", given)
        current_platform.check_and_update_config(flash)
        return flash.parallel_config.worker_cls

    claim(12)
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    monkeypatch.setattr(current_platform, "check_and_update_config", lambda _: None)
    register = entry_points(group="vllm.general_plugins")["cairn_kernels"].load()
    register()
    assert worker_class("auto") == "auto"
    monkeypatch.setenv("CAIRN_KERNELS", "indexer")
    register()
    assert worker_class("auto") == worker_class(plugin.WORKER_CLASS) == plugin.WORKER_CLASS
    with pytest.raises(Refusal, match="remove --worker-cls=Mine"):
        worker_class("Mine")
