from typing import NamedTuple

import torch

from cairn_kernels import pages

WIDTH = 512
FP8_WIDTH = 448
"""The rest of an entry is RoPE, in bf16."""
SCALE_GROUP = 64
VALUE_BYTES = 576
SCALE_BYTES = 8


class Selection(NamedTuple):
    """Token t attends to `slots[t, :lengths[t]]` of the cache, but for those that are -1."""

    cache: torch.Tensor
    slots: torch.Tensor
    lengths: torch.Tensor


def sparse_attention(
    queries: torch.Tensor, window: Selection, compressed: Selection | None, sinks: torch.Tensor, scale: float
) -> torch.Tensor:
    """An entry is both key and value, for every head. A head's sink is one more logit, whose value is zero."""
    parts = [_entries(selection) for selection in (window, compressed) if selection is not None]
    entries, live = (torch.cat(part, dim=1) for part in zip(*parts, strict=True))
    logits = (queries.float() @ entries.mT * scale).masked_fill(~live[:, None], -torch.inf)
    shares = torch.cat([logits, sinks.expand(len(queries), -1)[..., None]], dim=-1).softmax(dim=-1)
    return (shares[..., :-1].masked_fill(~live[:, None], 0) @ entries).to(queries.dtype)


def _entries(selection: Selection) -> tuple[torch.Tensor, torch.Tensor]:
    cache, slots, lengths = selection
    live = (torch.arange(slots.shape[1], device=slots.device) < lengths[:, None]) & (slots >= 0)
    values, exponents = pages.read(cache, slots * live, VALUE_BYTES)
    scales = torch.exp2(exponents.float() - 127).repeat_interleave(SCALE_GROUP, dim=-1)[..., :FP8_WIDTH]
    plain = values[..., :FP8_WIDTH].view(torch.float8_e4m3fn).float() * scales
    rope = values[..., FP8_WIDTH:].view(torch.bfloat16).float()
    return torch.cat([plain, rope], dim=-1).masked_fill(~live[..., None], 0), live
