"""What vLLM runs in each kernel's place. Each takes a kernel's arguments, and returns the call to time."""

from collections.abc import Callable
from functools import partial

import torch
from vllm import __version__
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias
from vllm.model_executor.layers.indexer_topk import get_indexer_topk
from vllm.model_executor.layers.sparse_attn_indexer import as_fp32_logits
from vllm.platforms import current_platform
from vllm.utils import deep_gemm, flashinfer
from vllm.v1.attention.ops import flashmla
from vllm.v1.worker.workspace import init_workspace_manager, is_workspace_manager_initialized

from cairn_kernels.attention.reference import WIDTH, Selection
from cairn_kernels.indexer.reference import PAGE_SIZE, TOP_K, Contexts
from cairn_kernels.indexer.reference import WIDTH as KEY_WIDTH
from cairn_kernels.moe_routing import reference as routing

Call = Callable[[], object]
_FLASHINFER_WORKSPACE_BYTES = 2**27
_FLASHMLA_HEADS = 64


def _attention(
    queries: torch.Tensor, window: Selection, compressed: Selection, sinks: torch.Tensor, scale: float
) -> Call:
    if current_platform.is_device_capability_family(120):
        return partial(
            flashinfer.flashinfer_trtllm_batch_decode_sparse_mla_dsv4,
            query=queries,
            workspace_buffer=queries.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8),
            swa_kv_cache=window.cache.unsqueeze(2),
            sparse_indices=window.slots.unsqueeze(1),
            swa_topk_lens=window.lengths,
            compressed_kv_cache=compressed.cache.unsqueeze(2),
            extra_sparse_indices=compressed.slots.unsqueeze(1),
            extra_sparse_topk_lens=compressed.lengths,
            sinks=sinks,
            bmm1_scale=scale,
            kv_layout="NHD",
            out=torch.empty_like(queries),
        )
    padding = _FLASHMLA_HEADS - len(sinks)
    return partial(
        flashmla.flash_mla_with_kvcache,
        q=torch.nn.functional.pad(queries, (0, 0, 0, padding)).unsqueeze(1),
        k_cache=window.cache.unsqueeze(2),
        indices=window.slots.unsqueeze(1),
        topk_length=window.lengths,
        extra_k_cache=compressed.cache.unsqueeze(2),
        extra_indices_in_kvcache=compressed.slots.unsqueeze(1),
        extra_topk_length=compressed.lengths,
        attn_sink=torch.nn.functional.pad(sinks, (0, padding)),
        softmax_scale=scale,
        head_dim_v=WIDTH,
        is_fp8_kvcache=True,
        block_table=None,
        cache_seqlens=None,
        tile_scheduler_metadata=flashmla.get_mla_metadata()[0],
    )


def _indexer(queries: torch.Tensor, weights: torch.Tensor, contexts: Contexts) -> Call:
    if not is_workspace_manager_initialized():
        init_workspace_manager(queries.device)
    lengths, page_table = contexts.lengths.unsqueeze(1), contexts.page_table[contexts.requests]
    cache, requests = contexts.cache, None
    if deep_gemm.mqa_logits_use_mx_scales():
        cache, requests = cache.clone(), contexts.requests
        scales = cache.flatten(1)[:, PAGE_SIZE * KEY_WIDTH :].view(torch.int32)
        scales.copy_((scales >> 23) * 0x01010101)
    multiprocessors = torch.cuda.get_device_properties(queries.device).multi_processor_count
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, multiprocessors, indices=requests)
    queries, cache, out = queries.unsqueeze(1), cache.unsqueeze(2), lengths.new_empty((len(lengths), TOP_K))
    precision = {} if __version__.startswith("0.33.") else {"logits_dtype": torch.float32}
    paging = (lengths, page_table, schedule, contexts.longest)

    def call() -> torch.Tensor:
        query_scales, head_weights = deep_gemm.mqa_logits_mx_inputs(queries, None, weights, **precision)
        scores = deep_gemm.fp8_fp4_paged_mqa_logits(
            (queries, query_scales), cache, head_weights, *paging, indices=requests, **precision
        )
        get_indexer_topk("auto")(as_fp32_logits(scores, contexts.lengths), lengths, 1, out, TOP_K, contexts.longest)
        return out

    return call


def _router_gemm(hidden: torch.Tensor, weight: torch.Tensor) -> Call:
    if current_platform.is_device_capability_family(120):
        return partial(torch.mm, hidden, weight.T, out_dtype=torch.float32)
    from vllm.model_executor.kernels.linear.cute_dsl.ll_bf16 import ll_bf16_gemm

    return partial(ll_bf16_gemm, hidden, weight)


def _moe_routing(logits: torch.Tensor, choice: torch.Tensor | routing.Hashed, total: float, _: None) -> Call:
    bias, table, token_ids = (None, *choice) if isinstance(choice, routing.Hashed) else (choice, None, None)
    options = {"hash_indices_table": table, "input_tokens": token_ids, "routed_scaling_factor": total}
    return partial(fused_topk_bias, logits, logits, "sqrtsoftplus", bias, routing.TOP_K, renormalize=True, **options)


BASELINES: dict[str, Callable[..., Call]] = {
    "attention": _attention,
    "indexer": _indexer,
    "router-gemm": _router_gemm,
    "moe-routing": _moe_routing,
}
