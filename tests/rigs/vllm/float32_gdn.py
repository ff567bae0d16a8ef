"""vLLM's gated delta rule in torch, with its names and arguments. Its own CPU kernels take only bfloat16, which
rounds too coarsely to tell a right state from a nearly right one. install.sh puts this file in their place."""

from itertools import pairwise

import qwen_kernels


def fused_gdn_gating_cpu(*, a, b, dt_bias, **rest):
    return qwen_kernels.fused_gdn_gating_cpu(rest["A_log"], a, b, dt_bias)


fused_sigmoid_gating_delta_rule_update_cpu = qwen_kernels.fused_sigmoid_gating_delta_rule_update_cpu


def chunk_gated_delta_rule_cpu(
    *, query, key, value, cu_seqlens, checkpoint_offsets=None, checkpoint_slots=None, **rest
):
    output, _, chunk_starts = qwen_kernels.chunk_gated_delta_rule_cpu(
        q=query, k=key, v=value, cu_seqlens=cu_seqlens, **rest
    )
    if checkpoint_offsets is not None:
        chunks = [-(-(end - start) // qwen_kernels.CHUNK) for start, end in pairwise(cu_seqlens.tolist())]
        for offset, slot, starts in zip(
            checkpoint_offsets, checkpoint_slots, chunk_starts[0].split(chunks), strict=True
        ):
            if offset:
                rest["initial_state"][slot] = starts[offset // qwen_kernels.CHUNK]
    return output, None
