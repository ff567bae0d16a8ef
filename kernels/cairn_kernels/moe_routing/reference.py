from typing import NamedTuple

import torch

EXPERTS = 256
TOP_K = 6


class Hashed(NamedTuple):
    """The first layers look a token's experts up by its id."""

    table: torch.Tensor
    token_ids: torch.Tensor


def route(
    logits: torch.Tensor, choice: torch.Tensor | Hashed, total: float, padding: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's weights, which sum to `total`, and its experts. Padding gets weight 0 and expert -1.

    `choice` is a table, or a bias that takes part in selection only. The lower expert wins a tie.
    """
    padding = torch.zeros_like(logits[:, 0], dtype=torch.bool) if padding is None else padding
    scores = torch.nn.functional.softplus(logits).sqrt().nan_to_num(nan=0)
    if isinstance(choice, Hashed):
        experts = choice.table[choice.token_ids.masked_fill(padding, 0)].long()
    else:
        experts = (scores + choice).argsort(dim=1, descending=True, stable=True)[:, :TOP_K]
    chosen = scores.gather(1, experts)
    weights = (chosen / chosen.sum(dim=1, keepdim=True) * total).nan_to_num(nan=0)
    return weights.masked_fill(padding[:, None], 0), experts.masked_fill(padding[:, None], -1).int()
