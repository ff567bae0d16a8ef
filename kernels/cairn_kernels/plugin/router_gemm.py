from typing import Any

import torch
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from cairn_kernels.refusal import Refusal
from cairn_kernels.router_gemm.kernel import MAX_TOKENS, router_logits
from cairn_kernels.router_gemm.reference import EXPERTS, HIDDEN


class CairnGate(GateLinear):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        found = (self.input_size, self.output_size, self.weight.dtype, self.out_dtype)
        if found != (HIDDEN, EXPERTS, torch.bfloat16, torch.float32):
            gate = "{} to {}, from {} to {}".format(*found)
            raise Refusal("router-gemm", f"it maps {HIDDEN} to {EXPERTS}, from bf16 to fp32, and this gate {gate}")

    def forward(self, x: torch.Tensor) -> Any:
        if len(x) > MAX_TOKENS:
            return super().forward(x)
        return self._return(router_logits(x, self.weight))


OURS = CairnGate


def swap() -> None:
    PluggableLayer.register_oot(CairnGate, name="GateLinear")


def layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GateLinear)]
