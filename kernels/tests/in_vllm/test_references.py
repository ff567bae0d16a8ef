"""Our references beside vLLM's own code: its PyTorch, and its Triton kernels in the interpreter."""

import importlib
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import dsv4_topk
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache
from vllm.platforms import current_platform
from vllm.v1.attention.ops.rocm_aiter_mla_sparse import fp8_paged_mqa_logits_torch

from cairn_kernels.attention import cases as attention
from cairn_kernels.attention.reference import Selection, sparse_attention
from cairn_kernels.indexer import cases as indexer
from cairn_kernels.indexer.reference import scores, top_entries
from cairn_kernels.moe_routing import cases as routing
from cairn_kernels.proof import draw
from cairn_kernels.router_gemm import cases as router_gemm


@pytest.fixture
def vllms_test():
    """The names in a file of vLLM's own tests, which hold the references for its CUDA kernels."""
    (source,) = Path(sys.prefix).parent.glob("vllm-*")
    return lambda path: runpy.run_path(str(source / "tests" / "kernels" / path))


@pytest.mark.parametrize("page_size", [2, 64])
def test_attention_reads_back_what_vllm_writes_to_the_cache(page_size):
    random = torch.Generator().manual_seed(0)
    # Numbers that fp8 holds exactly, with another scale in each group.
    exact = torch.randn(3, 8, 64, generator=random).to(torch.float8_e4m3fn).float()
    entries = (exact * 4 ** torch.arange(8.0)[:, None]).flatten(1).bfloat16()
    slots = torch.tensor([1, 64, 127])
    cache = torch.zeros(64, page_size * 584 + 576, dtype=torch.uint8)[:, :-576]
    quantize_and_insert_k_cache(entries, cache, slots, page_size)
    # A token that attends to one entry, with no sink, gets that entry.
    alone = Selection(cache.view(64, page_size, 584), slots[:, None], torch.ones(3))
    read = sparse_attention(torch.zeros(3, 1, 512), alone, None, torch.tensor([-torch.inf]), 1)[:, 0]
    assert torch.equal(read, entries.float())


@pytest.mark.parametrize("edge", ["one token", "partial pages and empty splits", "pages of two entries"])
def test_attention(edge, vllms_test):
    arguments = queries, window, compressed, sinks, scale = draw(attention.PROOF.edges[edge], "cpu")
    (window_rows, rows) = (
        [row[:length].tolist() for row, length in zip(one.slots, one.lengths, strict=True)]
        for one in (window, compressed)
    )
    theirs = vllms_test("attention/test_rocm_triton_attn_dsv4.py")["_ref_sparse_decode_ragged"](
        *(queries, window.cache.contiguous(), window_rows, scale, sinks, 64, compressed.cache.contiguous(), rows),
        extra_block_size=compressed.cache.shape[1],
    )
    torch.testing.assert_close(sparse_attention(*arguments), theirs, rtol=2**-7, atol=1e-4)


def test_indexer():
    arguments = queries, weights, contexts = draw(indexer.case([300], [2052], [10_001]), "cpu")
    cache, page_table, _, lengths, longest, _ = contexts
    theirs = fp8_paged_mqa_logits_torch(queries[:, None], cache.unsqueeze(2), weights, lengths, page_table, longest)
    torch.testing.assert_close(scores(*arguments), theirs)
    assert torch.equal(top_entries(*arguments)[1:].long(), theirs[1:].topk(512).indices.sort().values)


def test_router_gemm(config):
    hidden, weight = draw(router_gemm.case(16), "cpu")
    gate = GateLinear(4096, 256, out_dtype=torch.float32, force_fp32_compute=True)
    gate.weight.data = weight.float()
    gate.quant_method.process_weights_after_loading(gate)
    router_gemm.PROOF.compare(router_gemm.PROOF.reference(hidden, weight), gate(hidden)[0], ())


@pytest.mark.parametrize("edge", ["one token", "a batch with padding", "ties", "large logits"])
def test_routing_by_score(edge, monkeypatch):
    arguments = logits, bias, total, padding = draw(routing.PROOF.edges[edge], "cpu")
    # vLLM defines this kernel only for CUDA.
    monkeypatch.setattr(current_platform, "is_cuda", lambda: True)
    theirs = importlib.reload(dsv4_topk).dsv4_topk(logits, bias, torch.int32, total, padding)
    routing.PROOF.compare(routing.PROOF.reference(*arguments), theirs, ())


def test_routing_by_hash(vllms_test):
    arguments = logits, (table, token_ids), total, _ = draw(routing.case(9, hashed=True), "cpu")
    route = partial(vllms_test("moe/test_topk_softplus_sqrt.py")["_torch_topk_softplus_sqrt"], logits, 6, True, total)
    theirs = route(input_ids=token_ids, hash_indices_table=table)
    routing.PROOF.compare(routing.PROOF.reference(*arguments), theirs, ())
