from typing import Any

import torch
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia import model as nvidia_model
from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import DeepseekV4FlashInferSM120Attention

from cairn_kernels.attention.kernel import sparse_attention
from cairn_kernels.attention.reference import Selection


class CairnAttention(DeepseekV4FlashInferSM120Attention):
    """The projections, the caches and their metadata stay vLLM's. A batch has its decode tokens first."""

    def _forward_sparse_impl(
        self,
        q: torch.Tensor,
        output: torch.Tensor,
        flashmla_metadata: Any,
        swa_metadata: Any,
        self_kv_cache: torch.Tensor | None,
        swa_kv_cache: torch.Tensor,
        swa_only: bool,
    ) -> None:
        batch = swa_metadata
        decodes = slice(0, batch.num_decode_tokens)
        prefills = slice(decodes.stop, decodes.stop + batch.num_prefill_tokens)
        for tokens, slots, lengths in (
            (decodes, batch.decode_swa_indices, batch.decode_swa_lens),
            (prefills, batch.prefill_swa_indices, batch.prefill_swa_lens),
        ):
            if tokens.start < tokens.stop:
                window = Selection(swa_kv_cache, slots.flatten(1), lengths)
                compressed = None if swa_only else self._compressed(tokens, flashmla_metadata, batch)
                sparse_attention(q[tokens], window, compressed, self.attn_sink, self.scale, out=output[tokens])

    def _compressed(self, tokens: slice, layer: Any, batch: Any) -> Selection:
        if self.compress_ratio == 4:
            positions = self.topk_indices_buffer[tokens]
        elif tokens.start >= batch.num_decode_tokens:
            positions = layer.c128a_prefill_topk_indices
        else:
            slots = layer.c128a_global_decode_topk_indices.flatten(1)
            return Selection(self.kv_cache, slots, layer.c128a_decode_topk_lens)
        requests, is_real = batch.token_to_req_indices[tokens], batch.is_valid_token[tokens]
        page_size = layer.block_size // self.compress_ratio
        slots, lengths = compute_global_topk_indices_and_lens(
            positions, requests, layer.block_table, page_size, is_real
        )
        return Selection(self.kv_cache, slots, lengths)


OURS = CairnAttention


def swap() -> None:
    # The selector has no registry: it returns whatever this name means in its module.
    nvidia_model.DeepseekV4FlashInferSM120Attention = CairnAttention


def layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DeepseekV4Attention)]
