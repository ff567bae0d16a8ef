"""Our kernels, called through SGLang's own layers and on its metadata, beside its reference functions."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.layers.moe import topk
from sglang.srt.models.deepseek_v2 import MoEGate
from sglang.test.kernels.deepseek_v4.k_cache_reference import set_k_and_s_torch

from cairn_kernels.attention import cases as attention
from cairn_kernels.moe_routing import cases as routing
from cairn_kernels.proof import draw
from cairn_kernels.router_gemm import cases as router_gemm
from cairn_kernels.sglang import indexer, moe_routing
from cairn_kernels.sglang.startup import adapter


def fill(cache, page_size):
    """Random entries in every slot, laid out by SGLang's writer."""
    slots = len(cache) * page_size
    entries = SimpleNamespace(
        k_nope_fp8=(torch.randn(slots, 448) * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        k_rope_bf16=torch.randn(slots, 64).bfloat16(),
        scale_k_nope_ue8m0=torch.randint(119, 124, (slots, 7), dtype=torch.uint8),
    )
    set_k_and_s_torch(cache.view(torch.uint8), torch.arange(slots), entries, page_size)


@pytest.mark.parametrize("new", [(), (2, 3)], ids=["decode", "prefill"])
@pytest.mark.parametrize(("index", "ratio"), [(0, 0), (1, 4), (2, 128)], ids=["window", "ratio 4", "ratio 128"])
def test_attention_matches_sglangs_reference(index, ratio, new, stage):
    staged = stage((700, 1), new)
    backend, batch, layer = staged.backend, staged.forward_batch, staged.actual_module.attn
    layer.layer_id, pool, core = index, backend.token_to_kv_pool, backend.forward_metadata.core_metadata
    fill(pool.get_swa_key_buffer_radix(index), pool.get_swa_key_page_size())
    if ratio:
        fill(pool.get_extra_key_buffer(index), pool.get_extra_key_page_size(index))
    chosen = torch.arange(512) < core.c4_topk_lengths_raw[:, None]
    core.c4_sparse_page_indices.copy_(torch.where(chosen, torch.randperm(512), -1))
    # The last token is padding, which the metadata does not cover.
    queries, sinks = torch.randn(len(batch.positions) + 1, 16, 512).bfloat16(), torch.rand(16) * 8

    def attend():
        return backend.forward(queries, None, None, layer, batch, ratio, save_kv_cache=False, attn_sink=sinks)

    theirs = attend()
    adapter("attention").swap()
    ours = attend()
    assert not torch.equal(ours, theirs), "another kernel ran, whose last bits differ"
    attention.PROOF.compare(ours, theirs, ())


@pytest.fixture
def rank(stage, build_layer, monkeypatch):
    """Gives our choice and SGLang's: for each token its slots, and in a prefill its positions too."""
    adapter("indexer").swap()
    layer = build_layer(1).attn.indexer

    def rank(cached, new=(), padding=0, **options):
        staged = stage(cached, new)
        backend, core = staged.backend, staged.backend.forward_metadata.core_metadata
        backend.dsa_topk_backend = DSATopKBackend.TORCH
        # Signs, since SGLang's reference multiplies in bf16. The weights and the scales break the ties.
        cache = backend.token_to_kv_pool.get_index_k_with_scale_buffer(1)
        cache[:, : 64 * 128] = torch.randn(len(cache), 64 * 128).sign().to(torch.float8_e4m3fn).view(torch.uint8)
        cache[:, 64 * 128 :] = (torch.rand(len(cache), 64) + 0.5).view(torch.uint8)
        tokens = len(core.positions)
        queries, weights = torch.randn(tokens, 64, 128).sign().to(torch.float8_e4m3fn), torch.randn(tokens, 64, 1)
        # These are CUDA kernels.
        monkeypatch.setattr(layer, "compute_weights", lambda x, skip_scale: weights[: len(x)])
        monkeypatch.setattr(layer, "compute_q", lambda q_lora, _, given, __: (queries[: len(q_lora)], given))
        written = []
        monkeypatch.setattr(backend, "forward_indexer_compressor", lambda x, **_: written.append(len(x)))

        def choice(forward):
            outputs = [out for out in (core.c4_sparse_page_indices, core.c4_sparse_raw_indices) if out is not None]
            for out in outputs:
                out.fill_(7777)
            hidden = torch.empty(tokens + padding, 0)
            forward(layer, hidden, hidden, staged.forward_batch, backend, **options)
            return torch.stack(outputs).sort().values, [written.pop() for _ in list(written)]

        return choice(indexer.CairnIndexer.forward), choice(C4Indexer.forward)

    return rank


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (((2400, 1, 300),), {}),
        (((2400, 9),), {"padding": 2}),
        (((2400, 9),), {"padding": -1}),
        (((2400,),), {"skip_compressor": True}),
        (((2049, 0, 2300), (5, 2, 2)), {}),
    ],
    ids=["decode", "a padded batch", "padded metadata", "keys already written", "prefill"],
)
def test_the_indexer_picks_what_sglangs_reference_picks(batch, options, rank):
    (ours, our_keys), (theirs, their_keys) = rank(*batch, **options)
    assert (theirs[0] >= 0).all(dim=1).any(), "a token has 512 entries"
    assert torch.equal(ours, theirs)
    assert our_keys == their_keys


def test_the_indexer_ranks_a_long_prefill_in_pieces(rank, monkeypatch):
    pieces, top_entries = [], indexer.top_entries
    monkeypatch.setattr(indexer, "_MAX_SCORES", 1500)
    monkeypatch.setattr(indexer, "top_entries", lambda *given, out: pieces.append(len(out)) or top_entries(*given, out))
    (ours, _), (theirs, _) = rank((2300, 2400), (3, 2))
    assert pieces == [2, 2, 1]
    assert torch.equal(ours, theirs)


def test_the_gate_matches_sglangs_fp32_logits(build_layer):
    adapter("router-gemm").swap()
    gate = build_layer(1).mlp.gate
    hidden, gate.weight.data = draw(router_gemm.case(3), "cpu")
    ours = gate(hidden, None)
    gate.weight.data = gate.weight.float()
    router_gemm.PROOF.compare(ours, MoEGate.forward(gate, hidden), ())


@pytest.mark.parametrize(("tokens", "path"), [(16, "ours"), (17, "SGLang's")])
def test_the_gate_leaves_only_large_batches_to_sglang(tokens, path, build_layer, monkeypatch):
    adapter("router-gemm").swap()
    gate = build_layer(1).mlp.gate
    monkeypatch.setattr(MoEGate, "forward", lambda *_, **__: "SGLang's")
    monkeypatch.setattr("cairn_kernels.sglang.router_gemm.router_logits", lambda *_: "ours")
    assert gate(torch.empty(tokens, 4096), forward_batch=None) == path


def by_expert(weights, experts):
    order = experts.argsort(dim=1)
    return weights.gather(1, order), experts.gather(1, order)


@pytest.mark.parametrize("scaled", [False, True], ids=["scaled later", "scaled here"])
@pytest.mark.parametrize(
    ("real", "by_rank", "padding"),
    [(None, None, []), (4, None, [4, 5]), (None, [1, 3], [1, 2]), (5, [2, 3], [2, 5])],
    ids=["no padding", "a padded batch", "padded ranks", "both"],
)
def test_routing_by_score_matches_sglangs_reference(real, by_rank, padding, scaled, build_layer, monkeypatch):
    moe_routing.swap()
    block = build_layer(1).mlp
    logits, bias, total, _ = draw(routing.case(6), "cpu")
    block.gate.e_score_correction_bias.data = bias
    block.topk.topk_config.apply_routed_scaling_factor_on_output = scaled
    # As on CUDA, where SGLang trusts the kernel to leave padding out.
    monkeypatch.setattr(topk, "_is_cpu", False)
    monkeypatch.setattr(topk, "_is_cuda", True)
    monkeypatch.setattr(topk, "_resolve_dp_real_rows", lambda: by_rank and torch.tensor(by_rank))
    real = real and torch.tensor(real, dtype=torch.int32)
    ours = block.topk.forward_cuda(logits, logits, num_token_non_padded=real)
    weights, experts = topk.biased_topk_impl(
        *(logits, logits, bias, 6, True, "sqrtsoftplus", 0, total), apply_routed_scaling_factor_on_output=scaled
    )
    weights[padding], experts[padding] = 0, -1
    routing.PROOF.compare(by_expert(ours.topk_weights, ours.topk_ids), by_expert(weights, experts), ())


@pytest.mark.parametrize("scaled", [False, True], ids=["scaled later", "scaled here"])
def test_routing_by_hash_matches_sglangs_reference(scaled, build_layer, monkeypatch):
    moe_routing.swap()
    router = build_layer(0).mlp.topk
    logits, (router.tid2eid.data, token_ids), *_ = draw(routing.case(5, hashed=True), "cpu")
    router.apply_routed_scaling_factor_on_output = scaled
    ours = router(logits, logits, token_ids.long(), torch.tensor(4))
    monkeypatch.setenv("SGLANG_OPT_USE_FUSED_HASH_TOPK", "0")
    theirs = router(logits, logits, token_ids.long(), torch.tensor(4))
    routing.PROOF.compare((ours.topk_weights, ours.topk_ids), (theirs.topk_weights, theirs.topk_ids), ())
