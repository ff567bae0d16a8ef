from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router import base_router, fused_topk_bias_router, router_factory
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from cairn_kernels.moe_routing.kernel import route
from cairn_kernels.moe_routing.reference import EXPERTS, TOP_K, Hashed
from cairn_kernels.refusal import Refusal

# It moved in 0.34.
_padding_mask = getattr(base_router, "get_moe_padding_mask", None) or fused_topk_bias_router._get_padding_mask


class CairnRouter(FusedTopKBiasRouter):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        found = (self.top_k, self.global_num_experts, self.scoring_func)
        if found != (TOP_K, EXPERTS, "sqrtsoftplus"):
            theirs = "{} of {} by {}".format(*found)
            raise Refusal("moe-routing", f"it picks {TOP_K} of {EXPERTS} by sqrtsoftplus, and this model {theirs}")
        if not self.renormalize or self.num_fused_shared_experts or self.bias_vl is not None:
            raise Refusal("moe-routing", "it needs normalised weights, no fused shared experts and no image bias")

    def _compute_routing(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, indices_type: Any, *, input_ids: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The caller converts the experts to `indices_type`."""
        table, tokens = self._hash_indices_table, len(router_logits)
        choice = self.e_score_correction_bias if table is None else Hashed(table, input_ids[:tokens].int())
        return route(router_logits, choice, self.routed_scaling_factor, _padding_mask(tokens))


OURS = CairnRouter


def swap() -> None:
    # The factory has no registry: it builds whatever this name means in its module.
    router_factory.FusedTopKBiasRouter = CairnRouter


def layers(model: torch.nn.Module) -> list[Any]:
    runners: list[Any] = [module for module in model.modules() if isinstance(module, MoERunner)]
    if any(runner.is_monolithic for runner in runners):
        raise Refusal("moe-routing", "this MoE backend routes inside its own kernel; choose another --moe-backend")
    return [runner.router for runner in runners]
