"""One kernel scores the pages that a token sees. Another keeps the best of each segment, until one segment is left."""

import torch
import triton
import triton.language as tl

from cairn_kernels.indexer import reference
from cairn_kernels.indexer.reference import Contexts
from cairn_kernels.operands import expect

HEADS = tl.constexpr(reference.HEADS)
WIDTH = tl.constexpr(reference.WIDTH)
PAGE_SIZE = tl.constexpr(reference.PAGE_SIZE)
TOP_K = tl.constexpr(reference.TOP_K)
# As many scores as one program keeps in registers.
SEGMENT = tl.constexpr(8192)
LOWEST_RANK = tl.constexpr(-(2**31))
# Several for each multiprocessor, to hide the wait for a page.
_PROGRAMS = 1024


def top_entries(
    queries: torch.Tensor, weights: torch.Tensor, contexts: Contexts, out: torch.Tensor | None = None
) -> torch.Tensor:
    cache, page_table, requests, lengths, longest, exponent_scales = contexts
    tokens = len(queries)
    out = lengths.new_empty((tokens, TOP_K.value)) if out is None else out
    expect("queries", queries, torch.float8_e4m3fn, tokens, HEADS.value, WIDTH.value)
    expect("weights", weights, torch.float32, tokens, HEADS.value)
    expect("cache", cache, torch.uint8, None, PAGE_SIZE.value, WIDTH.value + reference.SCALE_BYTES, padded=True)
    expect("page_table", page_table, torch.int32, None, None, padded=True)
    expect("requests", requests, torch.int32, tokens)
    expect("lengths", lengths, torch.int32, tokens)
    expect("out", out, torch.int32, tokens, TOP_K.value)
    if not tokens:
        return out

    pages = max(1, triton.cdiv(longest, PAGE_SIZE.value))
    width = pages * PAGE_SIZE.value
    ranks = out.new_empty((tokens, width))
    paging = (cache, cache.stride(0), page_table, page_table.stride(0), requests, lengths)
    _score[tokens, min(pages, triton.cdiv(_PROGRAMS, tokens))](queries, weights, *paging, ranks, width, exponent_scales)

    positions = None
    while positions is not out:
        segments = triton.cdiv(ranks.shape[1], SEGMENT.value)
        kept_ranks, kept_lengths = out.new_empty((tokens, segments * TOP_K.value)), torch.empty_like(lengths)
        kept = (kept_ranks, out if segments == 1 else torch.empty_like(kept_ranks), kept_lengths)
        _keep_best[tokens, segments](ranks, positions, lengths, ranks.shape[1], *kept, num_warps=16)
        ranks, positions, lengths = kept
    return out


@triton.jit(do_not_specialize=["page_table", "page_table_stride", "requests", "lengths"])
def _score(
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.tensor,
    requests: tl.tensor,
    lengths: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    exponent_scales: tl.tensor,
) -> None:
    """Writes ranks: integers in the order of the scores. No page beyond a token's length is touched."""
    token = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + token), width)
    if (length <= TOP_K) | (tl.program_id(1) * PAGE_SIZE >= length):
        return
    head, row, column = tl.arange(0, HEADS), tl.arange(0, PAGE_SIZE), tl.arange(0, WIDTH)
    query = tl.load(queries + (token * HEADS + head)[None, :] * WIDTH + column[:, None])
    weight = tl.load(weights + token * HEADS + head)
    page_table += tl.load(requests + token).to(tl.int64) * page_table_stride

    for index in range(tl.program_id(1), tl.cdiv(length, PAGE_SIZE), tl.num_programs(1)):
        # The tail of a last page is scored too. It spoils only its own ranks, which nothing reads.
        page = cache + tl.load(page_table + index).to(tl.int64) * page_stride
        keys = tl.load(page.to(tl.pointer_type(tl.float8e4nv)) + row[:, None] * WIDTH + column[None, :])
        scale = tl.load((page + PAGE_SIZE * WIDTH).to(tl.pointer_type(tl.int32)) + row)
        scale = tl.where(exponent_scales, (scale & 0xFF) << 23, scale).to(tl.float32, bitcast=True)
        score = tl.sum(tl.maximum(tl.dot(keys, query), 0.0) * weight[None, :], axis=1) * scale
        bits = score.to(tl.int32, bitcast=True)
        tl.store(ranks + token * width + index * PAGE_SIZE + row, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit(do_not_specialize=["lengths"])
def _keep_best(
    ranks: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    kept_ranks: tl.tensor,
    kept_positions: tl.tensor,
    kept_lengths: tl.tensor,
) -> None:
    """Keeps a segment's best TOP_K, in their order. With no `positions`, each rank's position is its own place."""
    token, segment = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.minimum(tl.load(lengths + token), width)
    count = tl.minimum(length - segment * SEGMENT, SEGMENT)
    kept = (token * tl.num_programs(1) + segment) * TOP_K
    if segment == 0:
        tl.store(kept_lengths + token, length // SEGMENT * TOP_K + tl.minimum(length % SEGMENT, TOP_K))
        tl.store(kept_positions + kept + tl.arange(0, TOP_K), -1, tl.arange(0, TOP_K) >= count)
    if count <= 0:
        return
    place = segment * SEGMENT + tl.arange(0, SEGMENT)
    live = place < length
    # A token that keeps all its entries was not scored.
    rank = tl.load(ranks + token * width + place, place < tl.where(length > TOP_K, length, 0), other=LOWEST_RANK)

    # Raise the bar bit by bit, as far as TOP_K ranks still reach it.
    bar, bit = tl.full((), LOWEST_RANK, tl.int32), tl.full((), 31, tl.int32)
    while (count > TOP_K) & (bit >= 0):
        raised = bar ^ (1 << bit)
        reaching = tl.sum((rank >= raised).to(tl.int32))
        bar = tl.where(reaching >= TOP_K, raised, bar)
        count = tl.where(reaching >= TOP_K, reaching, count)
        bit -= 1

    # Those at the bar fill the room that is left, earliest first. One scan counts both kinds, in a half word each.
    above, level = rank > bar, live & (rank == bar)
    room = TOP_K - tl.sum(above.to(tl.int32))
    so_far = tl.cumsum((above.to(tl.int32) << 16) + level.to(tl.int32))
    level_so_far = so_far & 0xFFFF
    chosen = above | (level & (level_so_far <= room))
    slot = (so_far >> 16) + tl.minimum(level_so_far, room) - 1
    position = place if positions is None else tl.load(positions + token * width + place, live)
    tl.store(kept_ranks + kept + slot, rank, chosen)
    tl.store(kept_positions + kept + slot, position, chosen)
