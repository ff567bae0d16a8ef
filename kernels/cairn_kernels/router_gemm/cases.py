import torch

from cairn_kernels.proof import Arguments, Case, Proof
from cairn_kernels.router_gemm import kernel, reference
from cairn_kernels.router_gemm.reference import EXPERTS, HIDDEN


def case(tokens: int, stride: int = HIDDEN) -> Case:
    def make(random: torch.Generator) -> Arguments:
        hidden = torch.randn(tokens, stride, generator=random).bfloat16()[:, :HIDDEN]
        return hidden, (torch.randn(EXPERTS, HIDDEN, generator=random) * HIDDEN**-0.5).bfloat16()

    return make


def _compare(got: torch.Tensor, wanted: torch.Tensor, _: Arguments) -> None:
    """The logits are about 1, so any rounding to bf16 is far outside this."""
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-4)


PROOF = Proof(
    kernel=kernel.router_logits,
    reference=reference.router_logits,
    compare=_compare,
    edges={
        "one token": case(1),
        "a full tile": case(16),
        "more than a tile": case(17),
        "rows with gaps": case(5, stride=2 * HIDDEN),
    },
    workloads={f"{tokens} tokens": case(tokens) for tokens in (1, 4, 16)},
    least_bytes=lambda hidden, weight: hidden.nbytes + weight.nbytes + len(hidden) * EXPERTS * 4,
)
