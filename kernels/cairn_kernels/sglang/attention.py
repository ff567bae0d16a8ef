"""On sm_120, SGLang's back end gives both decode and prefill to one function. Its pages hold what vLLM's do."""

from typing import Any

import torch
from sglang.kernels.ops.attention import flash_mla_sm120
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.models.deepseek_v4 import MQALayer
from sglang.srt.runtime_context import get_platform

from cairn_kernels.attention.kernel import sparse_attention
from cairn_kernels.attention.reference import Selection
from cairn_kernels.refusal import Refusal


def attend(
    *,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor,
    extra_k_cache: torch.Tensor | None,
    extra_indices_in_kvcache: torch.Tensor,
    extra_topk_length: torch.Tensor,
    attn_sink: torch.Tensor,
    softmax_scale: float,
    head_dim_v: int,
) -> tuple[torch.Tensor, None]:
    """The caller does not read the second result, which would be the logarithms of the totals."""
    window, compressed = _selection(k_cache, indices, topk_length), None
    if extra_k_cache is not None:
        compressed = _selection(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    return sparse_attention(q.squeeze(1).contiguous(), window, compressed, attn_sink, softmax_scale).unsqueeze(1), None


def _selection(cache: torch.Tensor, slots: torch.Tensor, lengths: torch.Tensor) -> Selection:
    """SGLang types the cache's bytes as fp8, and gives it and the slots an axis for the one key head."""
    return Selection(cache.view(torch.uint8).squeeze(2), slots.squeeze(1).int(), lengths.int().contiguous())


def swap() -> None:
    # Their callers look these names up on each call.
    flash_mla_sm120.flash_mla_with_kvcache_sm120 = attend
    # Otherwise the model may pad a rank's heads to 64, for FlashInfer's sake.
    flash_mla_sm120.flashinfer_dsv4_decode_supports_num_heads = lambda heads, tokens: True


def layers(runner: Any) -> list[Any]:
    if type(backend := runner.attn_backend) is not DeepseekV4AttnBackend:
        raise Refusal("attention", f"SGLang chose {type(backend).__name__}; remove the flag that picks a backend")
    if not get_platform().is_sm120 or flash_mla_sm120.flash_mla_with_kvcache_sm120 is not attend:
        raise Refusal("attention", "SGLang's back end would call another kernel")
    if (layout := backend.token_to_kv_pool.get_swa_key_layout()) is not KVLayout.V4:
        raise Refusal("attention", f"it reads a cache of the layout v4, and this one's is {layout.value}")
    return [module for module in runner.model.modules() if isinstance(module, MQALayer)]
