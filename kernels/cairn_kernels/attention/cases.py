from collections.abc import Sequence

import torch

from cairn_kernels import pages
from cairn_kernels.attention import kernel, reference
from cairn_kernels.attention.reference import FP8_WIDTH, SCALE_BYTES, VALUE_BYTES, WIDTH, Selection
from cairn_kernels.proof import Arguments, Case, Proof

_WINDOW = 128
_TOP_K = 512
_BLOCK_TOKENS = 256
_WINDOW_PAGE_SIZE = 64


def case(contexts: Sequence[int], heads: int = 64, ratio: int | None = 4) -> Case:
    """A token for each length of context, in a layer that compresses `ratio` tokens to an entry."""

    def make(random: torch.Generator) -> Arguments:
        lengths = torch.tensor(contexts, dtype=torch.int32)
        window = _selection(lengths.clamp(max=_WINDOW), _WINDOW, _WINDOW_PAGE_SIZE, random)
        compressed = None
        if ratio:
            width = _TOP_K if ratio == 4 else max(contexts) // ratio + 1
            compressed = _selection((lengths // ratio).clamp(max=width), width, _BLOCK_TOKENS // ratio, random)
        queries = torch.randn(len(contexts), heads, WIDTH, generator=random).bfloat16()
        # From sinks that take nothing, as a padding head's, to those that take most.
        sinks = torch.rand(heads, generator=random) * 12
        sinks[-1] = -torch.inf
        return queries, window, compressed, sinks, WIDTH**-0.5

    return make


def _selection(lengths: torch.Tensor, width: int, page_size: int, random: torch.Generator) -> Selection:
    """Whatever must not be read is NaN: slots beyond a length name the first page, which is all NaN."""
    used = int(lengths.sum())
    entries = (used // page_size + 2) * page_size
    plain = (torch.randn(entries, FP8_WIDTH, generator=random) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    rope = torch.randn(entries, WIDTH - FP8_WIDTH, generator=random).bfloat16()
    values = torch.cat([plain.view(torch.uint8), rope.view(torch.uint8)], dim=1)
    exponents = torch.randint(119, 124, (entries, SCALE_BYTES), generator=random, dtype=torch.uint8)
    values[:page_size] = exponents[:, -1] = pages.NAN_BYTE

    slots = torch.zeros(len(lengths), width, dtype=torch.int32)
    shuffled = torch.randperm(entries - page_size, generator=random, dtype=torch.int32) + page_size
    slots[torch.arange(width) < lengths[:, None]] = shuffled[:used]
    return Selection(pages.join(values, exponents, page_size), slots, lengths)


def _compare(got: torch.Tensor, wanted: torch.Tensor, _: Arguments) -> None:
    """To within bf16's rounding of the weights and of the result, which is relative to a head's largest value."""
    unit = wanted.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-20)
    torch.testing.assert_close(got / unit, wanted / unit, rtol=0, atol=2**-6)


def _least_bytes(queries: torch.Tensor, window: Selection, compressed: Selection | None, *_: object) -> int:
    entries = sum(int(selection.lengths.sum()) for selection in (window, compressed) if selection)
    return 2 * queries.nbytes + entries * (VALUE_BYTES + SCALE_BYTES)


PROOF = Proof(
    kernel=kernel.sparse_attention,
    reference=reference.sparse_attention,
    compare=_compare,
    edges={
        "one token": case([100_000]),
        "partial pages and empty splits": case([1, 3, 67, 130], heads=16),
        "padding tokens": case([0, 40, 0], heads=8),
        "around the start of ranking": case([2047, 2051, 2052], heads=16),
        "only a window": case([5, 128], heads=32, ratio=None),
        "pages of two entries": case([127, 129, 150_000], heads=16, ratio=128),
        "a prefill, with no splits": case([*range(32), 3000]),
    },
    workloads={
        f"{tokens} tokens, {heads} heads": case([32_768] * tokens, heads)
        for heads in (16, 64)
        for tokens in (1, 16, 64, 512)
    },
    least_bytes=_least_bytes,
)
