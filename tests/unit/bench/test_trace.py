"""The simulator, on cases that can be worked out on paper."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_bench.endpoint import BenchError
from cairn_bench.trace.baselines import BASELINES
from cairn_bench.trace.cache import Cache
from cairn_bench.trace.cluster import Cluster
from cairn_bench.trace.formats import Entry, Recording, read_recordings
from cairn_bench.trace.report import ceiling, figures
from cairn_bench.trace.simulation import Sizing, simulate_baseline
from cairn_bench.trace.traffic import arrange, new_tokens
from cairn_prompt.stable_prefix import common_prefix_length

BLOCK = 10
prompt_lists = st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=8)
MOONCAKE_LINE = {"timestamp": 1500, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]}


def trace(*prompts, gap_s=100):
    """Each letter is a block."""
    ids = {}
    blocks = [[ids.setdefault(text[: end + 1], len(ids)) for end in range(len(text))] for text in prompts]
    entries = [Entry(number * gap_s, len(one) * BLOCK, 1, one) for number, one in enumerate(blocks)]
    return arrange([Recording(entries, BLOCK, 0, agent=False)], copies=1, window_s=0, seed=0)


def reused(requests, capacity_tokens=None, hybrid=False):
    cache, counts = Cache(capacity_tokens, hybrid=hybrid), []
    for request in requests:
        counts.append(cache.reusable(request))
        cache.keep(request, request.tokens)
        assert capacity_tokens is None or cache.tokens <= capacity_tokens
    return counts


@given(prompt_lists)
def test_an_endless_cache_reuses_the_longest_earlier_prefix_and_that_is_the_ceiling(prompts):
    longest = [
        BLOCK * max((common_prefix_length(earlier, prompt) for earlier in prompts[:number]), default=0)
        for number, prompt in enumerate(prompts)
    ]
    requests = trace(*prompts)
    assert reused(requests) == longest
    assert ceiling(requests) == pytest.approx(sum(longest) / (BLOCK * len("".join(prompts))))


@given(prompt_lists, st.integers(0, 100), st.booleans())
def test_no_cache_reuses_more_than_an_endless_one(prompts, capacity_tokens, hybrid):
    requests = trace(*prompts)
    pairs = zip(reused(requests, capacity_tokens, hybrid), reused(requests), strict=True)
    assert all(bounded <= endless for bounded, endless in pairs)


def test_a_full_cache_loses_the_end_of_its_oldest_prompt():
    assert reused(trace("aaaa", "bb", "aaaa"), capacity_tokens=45) == [0, 0, 25]


@pytest.mark.parametrize(("workers", "blocks"), [(1, 8), (2, 4), (4, 3)])
def test_a_cache_has_its_share_of_the_working_set_but_holds_the_longest_prompt(workers, blocks):
    sizing = Sizing(workers=workers, routers=1, load=1, cache=1, hybrid=False, fetch_speedup=0)
    assert sizing.cluster(trace("aaa", "bbb", "cc")).cache_tokens == blocks * BLOCK


def test_a_hybrid_model_resumes_only_where_a_prompt_ended():
    requests = trace("aa", "aaaa", "aaab")
    assert (reused(requests), reused(requests, hybrid=True)) == ([0, 20, 30], [0, 20, 20])


def test_a_prompt_waits_for_the_one_ahead_and_a_turn_for_its_last_reply():
    cluster = Cluster(workers=1, prefill_tokens_per_s=10, overhead_s=0)
    outcomes = simulate_baseline("round robin", trace("aaa", "bb", "bbb", gap_s=0), cluster)
    assert [one.first_token_s for one in outcomes] == pytest.approx([3, 5, 1])


def test_the_baselines_that_follow_a_conversation_reach_the_ceiling_and_the_others_do_not():
    requests = trace(*(letter * turn for turn in (1, 2, 3) for letter in "abc"))
    cluster = Cluster(workers=2, prefill_tokens_per_s=10)
    reuse = {name: figures(simulate_baseline(name, requests, cluster), 2).reuse for name in BASELINES}
    assert reuse["consistent hashing"] == reuse["longest prefix"] == ceiling(requests) == 0.5
    assert reuse["round robin"] == pytest.approx(1 / 6)


def test_copies_of_an_agent_share_nothing():
    agent = Recording([Entry(0, 20, 1, [0, 1]), Entry(5, 30, 1, [0, 1, 2])], BLOCK, 1, agent=True)
    assert sum(new_tokens(arrange([agent], copies=3, window_s=60, seed=0))) == 3 * 30


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("trace.jsonl", lambda line: line),
        ("trace.jsonl", lambda line: b"\r\n" + line + b"\r\n\r\n"),
        ("trace.jsonl", lambda line: line.decode().encode("utf-8-sig")),
        ("trace.jsonl.gz", gzip.compress),
    ],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved(json.dumps(MOONCAKE_LINE).encode()))
    assert read_recordings(tmp_path / name)[0].entries == [Entry(1.5, 600, 7, [0, 1])]


def test_a_sub_agent_keeps_time_from_its_own_start(tmp_path):
    step = {"t": 2, "in": 70, "hash_ids": [5]}
    line = {"block_size": 64, "system_tokens": 64, "requests": [step, {"t": 10, "requests": [step]}]}
    (tmp_path / "trace").write_text(json.dumps(line))
    assert read_recordings(tmp_path / "trace") == [
        Recording([Entry(2, 70, 0, [5]), Entry(12, 70, 0, [5])], 64, 1, True)
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("trace", "", "holds no request"),
        ("trace", json.dumps(MOONCAKE_LINE) + "\n{", "line 2"),
        ("trace", json.dumps(MOONCAKE_LINE | {"input_length": 9000}), "9000 tokens cannot have 2"),
        ("trace", '{"block_size": 64, "requests": [{"t": 0}]}', "needs `in` and `hash_ids`"),
        ("trace.gz", "plain", "not a whole gzip file"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(BenchError, match=cause):
        read_recordings(tmp_path / name)
