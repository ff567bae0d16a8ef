"""A small batch has only 16 tiles of output, so the sum is split too, to occupy most multiprocessors."""

import torch
import triton
import triton.language as tl

from cairn_kernels.operands import DOT_TYPE, expect
from cairn_kernels.router_gemm import reference

HIDDEN = tl.constexpr(reference.HIDDEN)
EXPERTS = tl.constexpr(reference.EXPERTS)
TILE = tl.constexpr(16)
SPLITS = tl.constexpr(8)
MAX_TOKENS = 16
"""Larger batches stay with the engine."""


def router_logits(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    expect("hidden", hidden, torch.bfloat16, None, HIDDEN.value, padded=True)
    expect("weight", weight, torch.bfloat16, EXPERTS.value, HIDDEN.value)
    tokens = len(hidden)
    parts = hidden.new_empty((SPLITS.value, tokens, EXPERTS.value), dtype=torch.float32)
    grid = (triton.cdiv(tokens, TILE.value), EXPERTS.value // TILE.value, SPLITS.value)
    _multiply[grid](hidden, hidden.stride(0), weight, parts, tokens)
    # Not atomic adds, whose order would change the last bits, and so the experts, from run to run.
    return parts.sum(dim=0)


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    hidden: tl.tensor, hidden_stride: tl.tensor, weight: tl.tensor, parts: tl.tensor, tokens: tl.tensor
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    expert = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    split = tl.program_id(2)
    column = split * (HIDDEN // SPLITS) + tl.arange(0, HIDDEN // SPLITS)
    left = tl.load(hidden + token * hidden_stride + column[None, :], token < tokens, other=0.0)
    right = tl.load(weight + expert * HIDDEN + column[:, None])
    product = tl.dot(left.to(DOT_TYPE), right.to(DOT_TYPE))
    tl.store(parts + (split * tokens + token) * EXPERTS + expert, product, token < tokens)
