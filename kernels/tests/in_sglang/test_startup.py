from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.layers.attention.deepseek_v4_trtllm_backend import DeepseekV4TrtllmAttnBackend
from sglang.srt.layers.moe.topk import TopKOutputFormat
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

from cairn_kernels import catalog
from cairn_kernels.catalog import PROOFS
from cairn_kernels.refusal import Refusal
from cairn_kernels.sglang import handshake, plugin, requirements
from cairn_kernels.sglang.startup import Startup, adapter


@pytest.fixture(autouse=True)
def termination_log(monkeypatch, tmp_path):
    monkeypatch.setattr("cairn_kernels.refusal._TERMINATION_LOG", path := tmp_path / "termination-log")
    path.touch()
    return path


@pytest.fixture
def runner(config, stage, monkeypatch):
    """As a scheduler's runner on sm_120, before it loads the model. Each check is cut to one case, on the CPU."""
    for name, proof in PROOFS.items():
        monkeypatch.setitem(PROOFS, name, replace(proof, edges={"one token": proof.edges["one token"]}))
    check = catalog.check
    monkeypatch.setattr(catalog, "check", lambda name, _: check(name, "cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (12, 0))
    return SimpleNamespace(
        server_args=ServerArgs(model_path="dummy"),
        model_config=SimpleNamespace(hf_config=config),
        attn_backend=stage((1,)).backend,
        device="cuda",
        is_draft_worker=False,
    )


@pytest.fixture
def start(runner, build_layer):
    """Our hooks in SGLang's order, around its real layers with no weights. Gives the kernels in the report."""

    def start(*names, amend=lambda model: None):
        startup = Startup(names)
        startup.prove_and_swap(runner)
        runner.model = torch.nn.ModuleList(map(build_layer, range(3)))
        amend(runner.model)
        assert startup.report({}, None) == {handshake.KEY: []}, "nothing is reported before it is confirmed"
        startup.confirm(None, runner)
        return startup.report({}, None)[handshake.KEY]

    return start


def test_the_model_takes_all_four_kernels(start, runner):
    assert start(*PROOFS) == list(PROOFS)
    assert [len(adapter(name).layers(runner)) for name in PROOFS] == [3, 1, 3, 3]


def test_a_kernel_that_was_not_named_is_not_swapped_in(start, runner):
    assert start("router-gemm") == ["router-gemm"]
    for name in "attention", "indexer", "moe-routing":
        with pytest.raises(Refusal, match=r"would call another kernel|built C4Indexer instead"):
            adapter(name).layers(runner)


def test_a_kernel_that_fails_its_check_stops_the_scheduler_and_kubernetes_is_told(start, termination_log, monkeypatch):
    proof = PROOFS["router-gemm"]
    monkeypatch.setitem(PROOFS, "router-gemm", replace(proof, kernel=lambda *given: proof.kernel(*given) * 1.01))
    with pytest.raises(Refusal, match="router-gemm cannot be used: it fails its check") as refusal:
        start("router-gemm")
    assert termination_log.read_text() == str(refusal.value)


def test_a_swap_that_sglang_passes_over_stops_the_scheduler(start, monkeypatch):
    monkeypatch.setattr(adapter("router-gemm"), "swap", lambda: None)
    with pytest.raises(Refusal, match="SGLang built MoEGate instead"):
        start("router-gemm")


def test_another_attention_back_end_stops_the_scheduler(start, runner):
    runner.attn_backend = object.__new__(DeepseekV4TrtllmAttnBackend)
    with pytest.raises(Refusal, match="SGLang chose DeepseekV4TrtllmAttnBackend"):
        start("attention")


def test_another_layout_of_the_cache_stops_the_scheduler(start, runner):
    runner.attn_backend.token_to_kv_pool.kv_layout = KVLayout.V41
    with pytest.raises(Refusal, match="this one's is v41"):
        start("attention")


def test_experts_that_route_for_themselves_stop_the_scheduler(start):
    def bypass(model):
        model[2].mlp.topk.topk_config.output_format = TopKOutputFormat.BYPASSED

    with pytest.raises(Refusal, match="choose another --moe-runner-backend"):
        start("moe-routing", amend=bypass)


def test_hashed_routing_in_pytorch_stops_the_scheduler(start, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_USE_FUSED_HASH_TOPK", "0")
    with pytest.raises(Refusal, match="unset SGLANG_OPT_USE_FUSED_HASH_TOPK"):
        start("moe-routing")


@pytest.mark.parametrize(
    ("name", "field", "value", "reason"),
    [
        ("indexer", "model_type", "deepseek_v41", "this model's type is deepseek_v41"),
        ("indexer", "index_topk", 1024, "this model 1024 by 64 of 128"),
        ("indexer", "compress_ratios", [0, 0, 0], "has no layer that would call it"),
        ("router-gemm", "n_routed_experts", 384, "this gate 4096 to 384"),
        ("moe-routing", "n_routed_experts", 384, "this model 6 of 384"),
        ("moe-routing", "norm_topk_prob", False, "it needs normalised weights"),
    ],
)
def test_another_model_stops_the_scheduler(name, field, value, reason, start, config):
    setattr(config, field, value)
    with pytest.raises(Refusal, match=reason):
        start(name)


def test_another_gpu_stops_the_scheduler(runner, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    with pytest.raises(Refusal, match="it is for sm_120 only, and this GPU is sm_100"):
        Startup(["attention"]).prove_and_swap(runner)


def test_a_draft_model_does_not_stand_for_the_model(runner):
    startup, runner.is_draft_worker = Startup(["indexer"]), True
    startup.prove_and_swap(runner)
    startup.confirm(None, runner)
    assert startup.report({}, None) == {handshake.KEY: []}


@pytest.mark.parametrize("flag", requirements._CONFLICTS)
def test_a_flag_that_would_pass_a_kernel_over_is_refused(flag):
    name = requirements._CONFLICTS[flag][0][0]
    requirements.vet_launch(name, ServerArgs(model_path="dummy"))
    with pytest.raises(Refusal, match=f"remove --{flag.replace('_', '-')}"):
        requirements.vet_launch(name, ServerArgs(model_path="dummy", **{flag: True}))


def test_another_release_of_sglang_is_refused(monkeypatch):
    monkeypatch.setattr(requirements, "__version__", "1.1.0")
    with pytest.raises(Refusal, match=r"written for SGLang 1\.0, and this is 1\.1\.0"):
        requirements.vet_launch("indexer", ServerArgs(model_path="dummy"))


def test_the_entry_point_hooks_nothing_unless_a_kernel_is_named(monkeypatch):
    targets = []
    monkeypatch.setattr(HookRegistry, "register", lambda target, *_: targets.append(target))
    plugin.register()
    assert not targets
    monkeypatch.setenv("CAIRN_KERNELS", "indexer")
    plugin.register()
    assert targets


@pytest.mark.parametrize("other", [{}, {handshake.KEY: ["indexer"]}], ids=["no plug-in", "one kernel short"])
def test_one_scheduler_without_a_kernel_stops_the_server(other, monkeypatch):
    monkeypatch.setenv("CAIRN_KERNELS", "attention,indexer")
    whole = {handshake.KEY: ["attention", "indexer"]}

    def through_the_controller(*reports):
        return [plugin._report_for_the_ranks({}, SimpleNamespace(_scheduler_init_infos=reports))]

    handshake.demand([whole, whole])
    handshake.demand(through_the_controller(whole, whole))
    for reports in [whole, other], through_the_controller(whole, other), []:
        with pytest.raises(Refusal, match="attention cannot be used: a scheduler started without it"):
            handshake.demand(reports)
