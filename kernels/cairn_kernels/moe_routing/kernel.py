"""One warp takes a token from logits to weights, in registers."""

import torch
import triton
import triton.language as tl

from cairn_kernels.moe_routing import reference
from cairn_kernels.moe_routing.reference import Hashed
from cairn_kernels.operands import expect

EXPERTS = tl.constexpr(reference.EXPERTS)
TOP_K = tl.constexpr(reference.TOP_K)
PLACES = tl.constexpr(triton.next_power_of_2(reference.TOP_K))


def route(
    logits: torch.Tensor, choice: torch.Tensor | Hashed, total: float, padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = len(logits)
    expect("logits", logits, torch.float32, tokens, EXPERTS.value)
    if isinstance(choice, Hashed):
        expect("table", choice.table, torch.int32, None, TOP_K.value)
        expect("token_ids", choice.token_ids, torch.int32, tokens)
    else:
        expect("bias", choice, torch.float32, EXPERTS.value)
    if padding is not None:
        expect("padding", padding, torch.bool, tokens)
    weights = logits.new_empty((tokens, TOP_K.value))
    experts = torch.empty_like(weights, dtype=torch.int32)
    chooser = (None, *choice) if isinstance(choice, Hashed) else (choice, None, None)
    _route[(tokens,)](logits, *chooser, padding, float(total), weights, experts, num_warps=1)
    return weights, experts


@triton.jit
def _score(logit: tl.tensor) -> tl.tensor:
    """The root of softplus. It is 0 for NaN, so that a spoilt row still names real experts."""
    small = tl.exp(-tl.abs(logit))
    # 1 + small rounds away what the root would magnify, so there the series takes over.
    log1p = tl.where(small < 0.03, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    return tl.where(logit == logit, tl.sqrt(tl.maximum(logit, 0.0) + log1p), 0.0)


@triton.jit(do_not_specialize=["token_ids", "padding"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    padding: tl.tensor,
    total: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * EXPERTS
    place = tl.arange(0, PLACES)
    live = place < (TOP_K if padding is None else tl.where(tl.load(padding + token), 0, TOP_K))

    if table is not None:
        chosen = tl.load(table + tl.load(token_ids + token) * TOP_K + place, live, other=0)
    else:
        expert = tl.arange(0, EXPERTS)
        merit = _score(tl.load(logits + expert)) + tl.load(bias + expert)
        chosen = tl.zeros((PLACES,), tl.int32)
        for turn in tl.static_range(TOP_K):
            best = tl.argmax(merit, axis=0, tie_break_left=True)
            chosen = tl.where(place == turn, best, chosen)
            merit = tl.where(expert == best, float("-inf"), merit)

    score = tl.where(live, _score(tl.load(logits + chosen)), 0.0)
    score_sum = tl.sum(score)
    tl.store(weights + token * TOP_K + place, score * total / tl.where(score_sum > 0, score_sum, 1.0), place < TOP_K)
    tl.store(experts + token * TOP_K + place, tl.where(live, chosen, -1), place < TOP_K)
