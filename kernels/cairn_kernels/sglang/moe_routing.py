"""Takes the place of SGLang's two routing kernels. Placing the experts on ranks, which follows them, stays SGLang's."""

from typing import Any

import torch
from sglang.kernels.fused_op import get_fused_op_backend
from sglang.kernels.ops.moe import dsv4
from sglang.srt.environ import envs
from sglang.srt.layers.moe import topk as routers
from sglang.srt.layers.moe.hash_topk import HashTopK
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

from cairn_kernels.moe_routing.kernel import route
from cairn_kernels.moe_routing.reference import EXPERTS, TOP_K, Hashed
from cairn_kernels.refusal import Refusal

Routes = tuple[torch.Tensor, torch.Tensor]


def route_by_score(
    *,
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor,
    topk: int,
    renormalize: bool,
    scoring_func: str,
    num_fused_shared_experts: int,
    routed_scaling_factor: float,
    apply_routed_scaling_factor_on_output: bool,
    num_token_non_padded: torch.Tensor | None,
    expert_location_dispatch_info: object,
    dp_real_rows: torch.Tensor | None = None,
) -> Routes:
    # A draft model's layers come here too, and `layers` never sees them.
    _vet(topk, gating_output.shape[1], scoring_func, num_fused_shared_experts, renormalize)
    total = routed_scaling_factor if apply_routed_scaling_factor_on_output else 1
    return route(gating_output, correction_bias, total, _padding(gating_output, num_token_non_padded, dp_real_rows))


def route_by_hash(
    *,
    router_logits: torch.Tensor,
    input_ids: torch.Tensor,
    tid2eid: torch.Tensor,
    num_fused_shared_experts: int,
    routed_scaling_factor: float,
    scoring_func: str,
) -> Routes:
    """Here the caller scales the weights, and leaves padding out."""
    _vet(tid2eid.shape[1], router_logits.shape[1], scoring_func, num_fused_shared_experts)
    return route(router_logits, Hashed(tid2eid, input_ids.int().contiguous()), 1)


def _padding(logits: torch.Tensor, real: torch.Tensor | None, real_by_rank: torch.Tensor | None) -> torch.Tensor | None:
    """SGLang counts the real rows: those of the batch, and those of each data-parallel rank's equal share of it."""
    padding = None
    for counts in real, real_by_rank:
        if counts is not None:
            places = torch.arange(len(logits) // counts.numel(), device=logits.device)
            beyond = (places >= counts.view(-1, 1)).flatten()
            padding = beyond if padding is None else padding | beyond
    return padding


def _vet(top_k: int, experts: int, scoring: str, shared: int, renormalize: bool = True) -> None:
    if shared or not renormalize:
        raise Refusal("moe-routing", "it needs normalised weights, and no fused shared experts")
    if (top_k, experts, scoring) != (TOP_K, EXPERTS, "sqrtsoftplus"):
        theirs = f"{top_k} of {experts} by {scoring}"
        raise Refusal("moe-routing", f"it picks {TOP_K} of {EXPERTS} by sqrtsoftplus, and this model {theirs}")


def swap() -> None:
    # Their callers look these names up on each call.
    routers.biased_topk_jit_kernel_impl = route_by_score
    dsv4.hash_topk = route_by_hash


def layers(runner: Any) -> list[Any]:
    if (routers.biased_topk_jit_kernel_impl, dsv4.hash_topk) != (route_by_score, route_by_hash):
        raise Refusal("moe-routing", "SGLang's routers would call another kernel")
    if get_fused_op_backend() is not None:
        raise Refusal("moe-routing", "a forced back end may route for itself; unset SGLANG_FORCE_FUSED_OP_BACKEND")
    blocks: list[Any] = [module for module in runner.model.modules() if isinstance(module, DeepseekV2MoE)]
    for block in blocks:
        _vet_router(block.topk, len(block.gate.weight))
    return blocks


def _vet_router(router: Any, experts: int) -> None:
    if isinstance(router, HashTopK):
        if not envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.get():
            raise Refusal(
                "moe-routing", "the first layers would route in PyTorch; unset SGLANG_OPT_USE_FUSED_HASH_TOPK"
            )
        _vet(router.topk, experts, router.score_func, router.num_shared_topk_slots)
        return
    config = router.topk_config
    if config.output_format != routers.TopKOutputFormat.STANDARD:
        raise Refusal(
            "moe-routing", "this MoE backend routes inside its own kernel; choose another --moe-runner-backend"
        )
    _vet(config.top_k, experts, config.scoring_func, config.num_shared_topk_slots, config.renormalize)
