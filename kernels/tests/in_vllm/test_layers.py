"""Our layers, called as the model calls them, on metadata from vLLM's own builders."""

from itertools import accumulate

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.models.deepseek_v4.nvidia import flashinfer_sparse
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as indexer_backend

from cairn_kernels.attention import cases as attention
from cairn_kernels.attention.reference import Selection, sparse_attention
from cairn_kernels.indexer import cases as indexer
from cairn_kernels.indexer.reference import top_entries
from cairn_kernels.moe_routing import cases as routing
from cairn_kernels.proof import draw
from cairn_kernels.router_gemm import cases as router_gemm

pytestmark = pytest.mark.usefixtures("swapped")


def common(batch, page_table):
    """`batch` has, for each request, its length of context and how many of those tokens are new."""
    contexts = torch.tensor([context for context, _ in batch], dtype=torch.int32)
    starts = torch.tensor([0, *accumulate(new for _, new in batch)], dtype=torch.int32)
    positions = torch.cat([torch.arange(context - new, context) for context, new in batch])
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=contexts,
        seq_lens_cpu_upper_bound=contexts,
        num_reqs=len(batch),
        num_actual_tokens=len(positions),
        max_query_len=int(starts.diff().max()),
        max_seq_len=int(contexts.max()),
        block_table_tensor=page_table,
        slot_mapping=positions,
        positions=positions,
    )


def builder(cache, config, **options):
    builder_class = cache.get_attn_backend().get_builder_cls()
    if hasattr(cache, "get_kv_cache_config"):
        spec = cache.get_kv_cache_config(config).spec
    else:
        spec = cache.get_kv_cache_spec(config)
    return builder_class(spec, [cache.prefix], config, torch.device("cpu"), **options)


def reference_as_flashinfer(query, out, sinks, bmm1_scale, **given):
    def selection(cache, slots, lengths):
        if given[cache] is not None:
            return Selection(given[cache].squeeze(2), given[slots].flatten(1), given[lengths])
        return None

    window = selection("swa_kv_cache", "sparse_indices", "swa_topk_lens")
    compressed = selection("compressed_kv_cache", "extra_sparse_indices", "extra_sparse_topk_lens")
    out.copy_(sparse_attention(query, window, compressed, sinks, bmm1_scale))


@pytest.mark.parametrize("index", [0, 1, 2], ids=["window", "ratio 4", "ratio 128"])
def test_attention_reads_what_vllms_layer_gives_flashinfer(index, build_layer, config, monkeypatch):
    layer = build_layer(index).attn
    batch = [(700, 1), (1, 1), (258, 3), (2, 2)]
    ratio = layer.compress_ratio if index else None
    queries, window, compressed, sinks, _ = draw(attention.case([700] * 7, ratio=ratio), "cpu")
    layer.attn_sink.data, layer.swa_cache_layer.kv_cache = sinks, window.cache
    layer.kv_cache = compressed and compressed.cache
    metadata = {}
    for cache in (layer.swa_cache_layer, layer)[: 2 if ratio else 1]:
        page_table = 1 + torch.arange(4 * 128, dtype=torch.int32).view(4, -1) % (len(cache.kv_cache) - 1)
        metadata[cache.prefix] = builder(cache, config).build(0, common(batch, page_table))
    entries = (common(batch, None).positions + 1) // 4
    layer.topk_indices_buffer[:7] = torch.where(torch.arange(512) < entries[:, None], torch.arange(512), -1)

    ours, theirs = torch.full((2, *queries.shape), torch.nan, dtype=torch.bfloat16)
    monkeypatch.setattr(flashinfer_sparse, "flashinfer_trtllm_batch_decode_sparse_mla_dsv4", reference_as_flashinfer)
    with set_forward_context(metadata, config):
        layer.forward_mqa(queries, None, None, ours)
        monkeypatch.delattr(type(layer), "_forward_sparse_impl")
        layer.forward_mqa(queries, None, None, theirs)
    attention.PROOF.compare(ours, theirs, ())


@pytest.fixture
def rank(build_layer, config, monkeypatch):
    """Gives the layer's buffer, the reference's answer for the batch's tokens, and the metadata."""
    monkeypatch.setattr(indexer_backend, "num_compute_units", lambda _: 188)

    def rank(batch, amend=lambda metadata: None, depth=1, exponent_scales=False, **modes):
        monkeypatch.setattr("cairn_kernels.plugin.indexer.mqa_logits_use_mx_scales", lambda: exponent_scales)
        layer = build_layer(1).attn.indexer.indexer_op
        contexts = [range(context - new + 1, context + 1) for context, new in batch if new]
        arguments = queries, weights, contexts = draw(
            indexer.case(*contexts, ties=True, exponent_scales=exponent_scales), "cpu"
        )
        layer.k_cache.kv_cache = contexts.cache
        page_table = torch.nn.functional.pad(contexts.page_table, (0, 0, 0, len(batch) - len(contexts.page_table)))
        building = builder(layer.k_cache, config, block_table_width=page_table.shape[1])
        # As a speculative configuration sets them.
        building.num_speculative_tokens, building.decode_threshold = depth - 1, depth
        building.offsets_buffer = torch.arange(depth, dtype=torch.int32)
        for mode, value in modes.items():
            monkeypatch.setattr(building, mode, value)
        metadata = building.build(0, common(batch, page_table))
        amend(metadata)
        with set_forward_context({layer.k_cache.prefix: metadata}, config):
            buffer = layer(torch.empty(len(queries) + 2, 0), queries, None, weights)
        assert (buffer[len(queries) : len(queries) + 2] == -1).all(), "padding tokens attend to nothing"
        return buffer[: len(queries)], top_entries(*arguments), metadata

    return rank


def test_the_indexer_ranks_decodes_beside_a_prefill_cut_into_chunks(rank, monkeypatch):
    builder_class = indexer_backend.DeepseekV32IndexerMetadataBuilder
    split = builder_class._split_indexer_prefill_chunks

    def split_for_16_kib_of_scores(contexts, new, workspace, _, **options):
        return split(contexts, new, workspace, 2**14, **options)

    monkeypatch.setattr(builder_class, "_split_indexer_prefill_chunks", staticmethod(split_for_16_kib_of_scores))
    got, wanted, metadata = rank([(3000, 1), (9, 1), (2056, 9), (2, 2), (2100, 2), (300, 2)])
    chunks = metadata.prefill.chunks
    assert any(chunk.skip_kv_gather for chunk in chunks), "a request is cut"
    assert any(chunk.num_reqs > 1 for chunk in chunks), "requests share a chunk"
    assert torch.equal(got, wanted)


def test_the_indexer_reads_scales_as_exponents_where_vllm_writes_them_so(rank):
    got, wanted, _ = rank([(3000, 1)], exponent_scales=True)
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("padding", [[], [(0, 0)]], ids=["uniform", "with a padding request"])
def test_the_indexer_ranks_speculated_tokens(padding, rank):
    got, wanted, metadata = rank([(2052, 2), (2400, 2), *padding], depth=2)
    assert (metadata.num_prefills, metadata.decode.requires_padding) == (0, bool(padding))
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("mode", ["use_flattening", "supports_varlen"], ids=["as on sm_120", "as on sm_100"])
def test_the_indexer_ranks_speculated_tokens_that_have_a_row_each(mode, rank, monkeypatch):
    load = InterpreterBuilder.create_masked_load

    def load_with_a_boolean_mask(builder, pointers, mask, *options):
        """The interpreter makes integers of a scalar comparison that is broadcast, as vLLM's kernel has one."""
        return load(builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load_with_a_boolean_mask)
    got, wanted, metadata = rank([(2053, 3), (9, 1), (2400, 2)], depth=3, **{mode: True})
    assert (metadata.num_prefills, metadata.decode.seq_lens.shape) == (0, (6, 1))
    assert torch.equal(got, wanted)


@pytest.mark.skipif(not hasattr(sparse_attn_indexer, "PrefillRowShard"), reason="only 0.33 shares a prefill out")
def test_the_indexer_ranks_only_its_own_share_of_a_prefill(rank, monkeypatch):
    exchanges = []
    monkeypatch.setattr(sparse_attn_indexer, "get_tensor_model_parallel_rank", lambda: 1)
    monkeypatch.setattr(sparse_attn_indexer.PrefillRowShard, "exchange_topk", lambda *given: exchanges.append(given))
    got, wanted, _ = rank([(9, 1), (2100, 5)], lambda metadata: setattr(metadata.prefill, "row_shard_sizes", [2, 3]))
    wanted[1:3] = -1
    assert torch.equal(got, wanted)
    assert len(exchanges) == 1


def test_the_gate_gives_fp32_logits(build_layer):
    gate = build_layer(1).ffn.gate
    hidden, gate.weight.data = draw(router_gemm.case(3), "cpu")
    logits, _ = gate(hidden)
    router_gemm.PROOF.compare(logits, router_gemm.PROOF.reference(hidden, gate.weight), ())


@pytest.mark.parametrize(("tokens", "path"), [(16, "ours"), (17, "vLLM's")])
def test_the_gate_leaves_only_large_batches_to_vllm(tokens, path, build_layer, monkeypatch):
    gate = build_layer(1).ffn.gate
    monkeypatch.setattr(GateLinear, "forward", lambda *_: ("vLLM's", None))
    monkeypatch.setattr("cairn_kernels.plugin.router_gemm.router_logits", lambda *_: "ours")
    assert gate(torch.empty(tokens, 4096)) == (path, None)


@pytest.mark.parametrize("index", [0, 1], ids=["hashed", "biased"])
def test_the_router_selects_experts_and_leaves_padding_out(index, build_layer, config):
    moe = build_layer(index).ffn
    arguments = logits, choice, _, padding = draw(routing.case(6, hashed=not index, padded=True), "cpu")
    if index:
        moe.gate.e_score_correction_bias.data, token_ids = choice, None
    else:
        moe.gate.tid2eid.data, token_ids = choice.table, choice.token_ids.long()
    with set_forward_context(None, config, is_padding=padding):
        weights, experts = moe.experts.router.select_experts(logits, logits, torch.int64, input_ids=token_ids)
    assert experts.dtype == torch.int64
    routing.PROOF.compare((weights, experts.int()), routing.PROOF.reference(*arguments), ())
