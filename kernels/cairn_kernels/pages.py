"""vLLM's paged caches: bytes of shape [pages, entries in a page, bytes in an entry].

Despite that shape, a page holds all its entries' values, and then all their scales.
"""

import torch

_ALIGNMENT = 576
NAN_BYTE = 0xFF
"""Repeated, it is NaN in every format of the caches."""


def join(values: torch.Tensor, scales: torch.Tensor, page_size: int) -> torch.Tensor:
    """From bytes of shape [entries, any]. As in vLLM, other layers' pages lie between these."""
    pages = len(values) // page_size
    content = torch.cat([values.reshape(pages, -1), scales.reshape(pages, -1)], dim=1)
    size = content.shape[1]
    pool = torch.full((pages, (size // _ALIGNMENT + 2) * _ALIGNMENT), NAN_BYTE, dtype=torch.uint8)
    pool[:, :size] = content
    return pool[:, :size].view(pages, page_size, -1)


def read(cache: torch.Tensor, slots: torch.Tensor, value_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes of each slot's values, and of its scales."""
    page_size = cache.shape[1]
    page, row = slots // page_size, slots % page_size
    parts = cache.flatten(1).tensor_split([page_size * value_bytes], dim=1)
    values, scales = (part.view(len(cache), page_size, -1)[page, row] for part in parts)
    return values, scales
