from typing import NamedTuple

import torch

from cairn_kernels import pages

HEADS = 64
WIDTH = 128
SCALE_BYTES = 4
PAGE_SIZE = 64
TOP_K = 512


class Contexts(NamedTuple):
    """Token t sees the first `lengths[t]` entries on the pages `page_table[requests[t]]`."""

    cache: torch.Tensor
    page_table: torch.Tensor
    requests: torch.Tensor
    lengths: torch.Tensor
    longest: int
    """A bound on the lengths that the host knows."""
    exponent_scales: bool = False
    """A scale is four equal UE8M0 bytes, as vLLM writes it on sm_100, rather than an fp32."""


def top_entries(queries: torch.Tensor, weights: torch.Tensor, contexts: Contexts) -> torch.Tensor:
    """The positions of each token's best entries, in ascending order, and then -1. The earlier entry wins a tie."""
    best = scores(queries, weights, contexts).argsort(dim=1, descending=True, stable=True)[:, :TOP_K]
    best = best.sort(dim=1).values
    return torch.where(best < contexts.lengths[:, None], best, -1).int()


def scores(queries: torch.Tensor, weights: torch.Tensor, contexts: Contexts) -> torch.Tensor:
    """The weighted sum over heads of ReLU(query . key), and -inf beyond a token's length."""
    position = torch.arange(max(contexts.longest, TOP_K), device=queries.device)
    live = position < contexts.lengths[:, None]
    page = contexts.page_table[contexts.requests[:, None], position * live // PAGE_SIZE]
    keys, scales = pages.read(contexts.cache, (page * PAGE_SIZE + position % PAGE_SIZE) * live, WIDTH)
    scales = torch.exp2(scales[..., :1].float() - 127) if contexts.exponent_scales else scales.view(torch.float32)
    products = (keys.view(torch.float8_e4m3fn).float() @ queries.float().mT) * scales
    return (products.relu() * weights[:, None]).sum(dim=-1).masked_fill(~live, -torch.inf)
