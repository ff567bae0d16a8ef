import pytest
import torch

from cairn_kernels.attention.cases import PROOF, case
from cairn_kernels.attention.kernel import sparse_attention
from cairn_kernels.proof import draw


def tokens_of(selection, tokens):
    return selection._replace(slots=selection.slots[tokens], lengths=selection.lengths[tokens])


def test_a_prefill_cut_into_chunks_gives_the_same_answer_with_other_splits(device):
    arguments = queries, window, compressed, sinks, scale = draw(case(range(2046, 2056), heads=16), device)
    out = torch.full_like(queries, torch.nan)
    for chunk in (slice(0, 1), slice(1, 1), slice(1, 4), slice(4, 10)):
        selections = tokens_of(window, chunk), tokens_of(compressed, chunk)
        sparse_attention(queries[chunk], *selections, sinks, scale, out=out[chunk])
    PROOF.compare(out, PROOF.reference(*arguments), arguments)


def test_holes_are_skipped_even_if_they_fill_a_split(device):
    arguments = _, window, compressed, *_ = draw(case([3000, 100], heads=16), device)
    compressed.slots[0, 32:96] = compressed.slots[0, ::7] = window.slots[1] = compressed.slots[1] = -1
    PROOF.check(arguments)
    assert not sparse_attention(*arguments)[1].any()


@pytest.mark.parametrize("sink", [-torch.inf, -200, 200])
def test_large_logits_and_sinks_do_not_overflow(sink, device):
    queries, window, compressed, sinks, scale = draw(case([0, 600], heads=16), device)
    PROOF.check((queries * 32, window, compressed, sinks.fill_(sink), scale))


def test_a_page_may_lie_beyond_two_gigabytes(device):
    queries, window, _, sinks, scale = draw(case([128], heads=16, ratio=None), device)
    far = torch.empty_strided(window.cache.shape, (2**30, 584, 1), dtype=torch.uint8, device=device)
    assert window.slots.max() // 64 >= 2
    PROOF.check((queries, window._replace(cache=far.copy_(window.cache)), None, sinks, scale))
