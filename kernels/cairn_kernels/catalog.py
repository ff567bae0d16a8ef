"""The kernels, by the names that `engine.kernels` gives them."""

import torch

from cairn_kernels.attention import cases as attention
from cairn_kernels.indexer import cases as indexer
from cairn_kernels.moe_routing import cases as moe_routing
from cairn_kernels.proof import draw
from cairn_kernels.refusal import Refusal
from cairn_kernels.router_gemm import cases as router_gemm

PROOFS = {
    "attention": attention.PROOF,
    "indexer": indexer.PROOF,
    "router-gemm": router_gemm.PROOF,
    "moe-routing": moe_routing.PROOF,
}


def check(name: str, device: torch.device | str) -> None:
    proof = PROOFS[name]
    for edge, case in proof.edges.items():
        try:
            proof.check(draw(case, device))
        except Exception as error:
            raise Refusal(name, f"it fails its check on {device}, in the case {edge!r}: {error}") from error
