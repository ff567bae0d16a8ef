from collections.abc import Callable

import torch

from cairn_kernels.moe_routing import kernel, reference
from cairn_kernels.moe_routing.reference import EXPERTS, TOP_K, Hashed
from cairn_kernels.proof import Arguments, Case, Proof

_VOCABULARY = 129_280
_TOTAL = 1.5


def case(
    tokens: int,
    hashed: bool = False,
    padded: bool = False,
    shape: Callable[[torch.Tensor], torch.Tensor] = torch.positive,
    bias_scale: float = 0.5,
) -> Case:
    def make(random: torch.Generator) -> Arguments:
        logits = shape(torch.randn(tokens, EXPERTS, generator=random) * 2)
        bias = torch.randn(EXPERTS, generator=random) * bias_scale
        table = torch.randint(EXPERTS, (_VOCABULARY, TOP_K), generator=random, dtype=torch.int32)
        token_ids = torch.randint(_VOCABULARY, (tokens,), generator=random, dtype=torch.int32)
        padding = torch.arange(tokens) >= tokens // 2 if padded else None
        if padding is not None:
            logits[padding], token_ids[padding] = torch.nan, -1
        return logits, Hashed(table, token_ids) if hashed else bias, _TOTAL, padding

    return make


def _compare(got: tuple[torch.Tensor, ...], wanted: tuple[torch.Tensor, ...], _: Arguments) -> None:
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-7)


PROOF = Proof(
    kernel=kernel.route,
    reference=reference.route,
    compare=_compare,
    edges={
        "one token": case(1),
        "a batch with padding": case(17, padded=True),
        "ties": case(4, shape=torch.round, bias_scale=0),
        "large logits": case(4, shape=lambda logits: logits * 50),
        "scores near zero": case(4, shape=lambda logits: logits - 25),
        "a row of NaN": case(1, shape=lambda logits: logits * torch.nan),
        "a hash table": case(5, hashed=True),
        "a hash table with padding": case(5, hashed=True, padded=True),
    },
    workloads={
        **{f"{tokens} tokens": case(tokens) for tokens in (1, 16, 256)},
        "16 tokens, hashed": case(16, hashed=True),
    },
    least_bytes=lambda logits, choice, *_: len(logits) * 4 * (4 * TOP_K if isinstance(choice, Hashed) else EXPERTS),
)
