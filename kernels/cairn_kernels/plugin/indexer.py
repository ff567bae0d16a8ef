from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from cairn_kernels.indexer.kernel import top_entries
from cairn_kernels.indexer.reference import TOP_K, WIDTH, Contexts
from cairn_kernels.refusal import Refusal

# Only 0.33 divides this model's prefill among the ranks. Later, each rank takes all of it.
_RowShard = getattr(sparse_attn_indexer, "PrefillRowShard", None)


class CairnIndexer(SparseAttnIndexer):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.use_fp4_cache:
            raise Refusal("indexer", "it reads an fp8 cache; add --attention_config.indexer_kv_dtype=fp8")
        if self.use_pcp or self.dcp_world_size > 1:
            raise Refusal("indexer", "it does not work with context parallelism")
        if (self.topk_tokens, self.head_dim) != (TOP_K, WIDTH):
            found = f"{self.topk_tokens} of {self.head_dim}"
            raise Refusal("indexer", f"it picks {TOP_K} entries of width {WIDTH}, and this model picks {found}")
        buffer = self.topk_indices_buffer
        self._places = torch.arange(len(buffer), dtype=torch.int32, device=buffer.device)
        self._exponent_scales = mqa_logits_use_mx_scales()

    def forward(self, hidden_states: torch.Tensor, queries: torch.Tensor, keys: None, weights: torch.Tensor) -> Any:
        """The model's compressor has already written the keys to the cache."""
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):
            # vLLM is measuring memory. Its layer computes nothing then, but reserves room for a chunk's scores.
            return super().forward(hidden_states, queries, keys, weights)
        batch, out = metadata[self.k_cache.prefix], self.topk_indices_buffer

        def rank(start: int, *where: Any) -> None:
            contexts = Contexts(self.k_cache.kv_cache, *where)._replace(exponent_scales=self._exponent_scales)
            tokens = slice(start, start + len(contexts.lengths))
            top_entries(queries[tokens], weights[tokens], contexts, out=out[tokens])

        # No chunk covers padding, or a request too short to have an entry.
        out[batch.num_decode_tokens : len(hidden_states)] = -1
        if batch.num_decodes:
            requests, lengths = self._decodes(batch.decode, batch.num_decode_tokens)
            # A captured graph is replayed at every length of context.
            rank(0, batch.decode.block_table, requests, lengths, self.max_model_len)
        if batch.num_prefills:
            shard = _RowShard.from_metadata(batch.prefill, batch.num_decode_tokens) if _RowShard else None
            for chunk in batch.prefill.chunks:
                whole = (chunk.token_start, chunk.token_end, chunk.cu_seqlen_ks, chunk.cu_seqlen_ke)
                if ours := shard.narrow(chunk) if shard else whole:
                    start, _, firsts, ends = ours
                    requests = torch.searchsorted(chunk.cu_seq_lens[1:-1], firsts, right=True, out_int32=True)
                    rank(start, chunk.block_table, requests, ends - firsts, chunk.max_seqlen_k)
            if shard:
                shard.exchange_topk(out, TOP_K)
        return out

    def _decodes(self, decode: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's request and length. A row of `seq_lens` ends with the length at its request's last token."""
        places, (rows, depth) = self._places[:tokens], decode.seq_lens.shape
        if rows * depth == tokens and not decode.requires_padding:
            return places if depth == 1 else places // depth, decode.seq_lens.flatten()
        ends = decode.decode_lens.cumsum(0, dtype=torch.int32)
        requests = torch.searchsorted(ends[:-1], places, right=True, out_int32=True)
        from_end = ends[requests] - places
        return requests, decode.seq_lens[requests, depth - from_end.clamp(min=1)] * (from_end > 0)


OURS = CairnIndexer


def swap() -> None:
    CustomOp.register_oot(CairnIndexer, name="SparseAttnIndexer")


def layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, SparseAttnIndexer)]
