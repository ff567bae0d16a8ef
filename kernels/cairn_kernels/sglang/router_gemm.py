from typing import Any

import torch
from sglang.srt.models import deepseek_v2
from sglang.srt.models.deepseek_v2 import MoEGate

from cairn_kernels.refusal import Refusal
from cairn_kernels.router_gemm.kernel import MAX_TOKENS, router_logits
from cairn_kernels.router_gemm.reference import EXPERTS, HIDDEN


class CairnGate(MoEGate):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        experts, hidden = self.weight.shape
        if (hidden, experts, self.weight.dtype) != (HIDDEN, EXPERTS, torch.bfloat16):
            gate = f"{hidden} to {experts}, from {self.weight.dtype}"
            raise Refusal("router-gemm", f"it maps {HIDDEN} to {EXPERTS}, from bf16, and this gate {gate}")

    def forward(self, hidden_states: torch.Tensor, *args: Any, **options: Any) -> Any:
        if len(hidden_states) > MAX_TOKENS:
            return super().forward(hidden_states, *args, **options)
        return router_logits(hidden_states, self.weight)


def swap() -> None:
    # V4 uses V2's block of experts, which builds whatever this name means in its module.
    deepseek_v2.MoEGate = CairnGate


def layers(runner: Any) -> list[Any]:
    gates = [module for module in runner.model.modules() if isinstance(module, MoEGate)]
    for gate in gates:
        if not isinstance(gate, CairnGate):
            raise Refusal("router-gemm", f"SGLang built {type(gate).__name__} instead")
    return gates
