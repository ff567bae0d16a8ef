import pytest
import torch

from cairn_kernels.indexer import reference
from cairn_kernels.indexer.cases import PROOF, case
from cairn_kernels.indexer.kernel import top_entries
from cairn_kernels.proof import draw


def test_ranking_starts_above_2051_tokens(device):
    arguments = draw(case([2051, 2052]), device)
    under, over = top_entries(*arguments).tolist()
    worst = int(reference.scores(*arguments)[1].argmin())
    assert under == list(range(512))
    assert over == [position for position in range(513) if position != worst]


def test_the_earlier_entry_wins_a_tie(device):
    arguments = queries, weights, contexts = draw(PROOF.edges["ties"], device)
    assert torch.equal(top_entries(*arguments), reference.top_entries(*arguments))
    # Scores of 0.0 and -0.0 are equal too.
    assert top_entries(queries, weights * 0, contexts).tolist() == [list(range(512))] * 3


def test_negative_scores_are_ranked(device):
    queries, weights, contexts = draw(case([6000]), device)
    PROOF.check((queries, -weights.abs(), contexts))


def test_a_context_of_three_rounds_of_selection(device):
    PROOF.check(draw(case([530_000]), device))


def test_a_prefill_cut_into_chunks_picks_the_same_entries(device):
    arguments = queries, weights, contexts = draw(case(range(2048, 2056), range(5000, 5004)), device)
    out = torch.full((12, 512), -7, dtype=torch.int32, device=device)
    for chunk in (slice(0, 3), slice(3, 3), slice(3, 9), slice(9, 12)):
        lengths = contexts.lengths[chunk]
        part = contexts._replace(
            requests=contexts.requests[chunk], lengths=lengths, longest=max(lengths.tolist(), default=0)
        )
        top_entries(queries[chunk], weights[chunk], part, out=out[chunk])
    assert torch.equal(out, top_entries(*arguments))
    PROOF.compare(out, reference.top_entries(*arguments), arguments)


def test_no_page_is_read_beyond_a_length_or_before_ranking_starts(device):
    arguments = _, _, contexts = draw(case([2051], [2560], longest=20_000), device)
    wanted = reference.top_entries(*arguments)
    # Reading such a page would end the process.
    contexts.page_table[0] = contexts.page_table[1, 10:] = 2**31 - 1
    PROOF.compare(top_entries(*arguments), wanted, draw(case([2051], [2560], longest=20_000), device))


def test_a_page_may_lie_beyond_two_gigabytes(device):
    queries, weights, contexts = draw(case([2300]), device)
    far = torch.empty_strided(contexts.cache.shape, (2**28, 132, 1), dtype=torch.uint8, device=device)
    PROOF.check((queries, weights, contexts._replace(cache=far.copy_(contexts.cache))))


@pytest.mark.parametrize("seed", range(4))
def test_random_batches_with_exact_scores(seed, device):
    lengths = torch.randint(6000, (3, 2), generator=torch.Generator().manual_seed(seed))
    arguments = draw(case(*lengths.tolist(), ties=True), device, seed)
    assert torch.equal(top_entries(*arguments), reference.top_entries(*arguments))
