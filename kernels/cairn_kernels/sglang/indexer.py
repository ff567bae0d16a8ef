"""SGLang has a row of the page table for each token, and wants slots of the cache where vLLM wants positions."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsv4.indexer import C4Indexer
from sglang.srt.models import deepseek_v4

from cairn_kernels.indexer.kernel import top_entries
from cairn_kernels.indexer.reference import HEADS, PAGE_SIZE, TOP_K, WIDTH, Contexts
from cairn_kernels.refusal import Refusal

# 256 MiB. A long prefill is ranked in pieces, since SGLang sets no memory aside for its scores.
_MAX_SCORES = 2**26


class CairnIndexer(C4Indexer):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        found = (self.index_topk, self.n_heads, self.head_dim)
        if found != (TOP_K, HEADS, WIDTH):
            theirs = "{} by {} of {}".format(*found)
            raise Refusal("indexer", f"it picks {TOP_K} entries by {HEADS} heads of {WIDTH}, and this model {theirs}")

    def forward(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        forward_batch: Any,
        attn_backend: Any,
        enable_multi_stream: bool = False,
        q_lora_ready: Any = None,
        skip_compressor: bool = False,
        q_lora_quant: Any = None,
    ) -> None:
        """The queries, their weights and the writing of the keys stay SGLang's."""
        if forward_batch.forward_mode.is_idle():
            return
        metadata = attn_backend.forward_metadata
        positions = metadata.core_metadata.positions
        # Either the batch or its metadata may be padded.
        tokens = min(len(x), len(q_lora), len(positions))
        inputs = (x[:tokens], q_lora[:tokens], self, positions[:tokens], forward_batch)
        if enable_multi_stream:
            queries, weights = attn_backend._forward_prepare_multi_stream(*inputs, self.alt_streams, q_lora_ready)
        else:
            quantised = q_lora_quant if len(q_lora) == tokens else None
            queries, weights = attn_backend._forward_prepare_normal(*inputs, skip_compressor, quantised)
        cache = attn_backend.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id=self.layer_id)
        _rank(queries, weights.squeeze(2), cache.view(len(cache), PAGE_SIZE, -1), metadata)


def _rank(queries: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, metadata: Any) -> None:
    batch, out = metadata.indexer_metadata, metadata.core_metadata
    lengths, longest = batch.compressed_seq_lens.flatten().int(), batch.max_compressed_seq_len
    tokens, step = min(len(queries), len(lengths)), max(1, _MAX_SCORES // max(1, longest))
    for start in range(0, tokens, step):
        rows = slice(start, min(start + step, tokens))
        page_table = batch.page_table[rows].int()
        own_rows = torch.arange(len(page_table), dtype=torch.int32, device=cache.device)
        kept = None if out.c4_sparse_raw_indices is None else out.c4_sparse_raw_indices[rows]
        contexts = Contexts(cache, page_table, own_rows, lengths[rows], longest)
        positions = top_entries(queries[rows], weights[rows], contexts, out=kept)
        out.c4_sparse_page_indices[rows] = _slots(positions, page_table)


def _slots(positions: torch.Tensor, page_table: torch.Tensor) -> torch.Tensor:
    pages = page_table.gather(1, positions.clamp(min=0).long() // PAGE_SIZE)
    return torch.where(positions < 0, -1, pages * PAGE_SIZE + positions % PAGE_SIZE)


def swap() -> None:
    # The model builds whatever this name means in its module.
    deepseek_v4.C4Indexer = CairnIndexer


def layers(runner: Any) -> list[Any]:
    indexers = [module for module in runner.model.modules() if isinstance(module, C4Indexer)]
    for indexer in indexers:
        if not isinstance(indexer, CairnIndexer):
            raise Refusal("indexer", f"SGLang built {type(indexer).__name__} instead")
    return indexers
