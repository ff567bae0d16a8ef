import json
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines.client import TooLarge
from cairn_engines.interface import Target
from cairn_engines.tokens import Tokens
from cairn_engines.vllm.metrics import MetricsPage
from cairn_engines.vllm.prompt import Media, Prompt
from cairn_engines.vllm.server import VllmServer
from cairn_engines.vllm.transfer_plan import TransferPlan, plan_transfer
from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH

CHAT = {"model": "m", "messages": [{"role": "user"}], "max_tokens": 900, "stop": "x"}


def way(length, prefill=("prefill", 1024), **held):
    return plan_transfer(length, {"decode": 0, "prefill": 0} | held, "decode", prefill, 32, lambda _: True)


def test_only_enough_new_tokens_go_through_prefill():
    assert way(1024) == TransferPlan("prefill")
    assert way(1023) == way(5000, decode=4000) == way(5000, prefill=None) == TransferPlan("decode")


def test_whoever_computes_starts_from_the_longest_checkpoint():
    assert way(9000, decode=4000) == TransferPlan("prefill", "decode", 4033)
    assert way(4500, peer=4000) == TransferPlan("decode", "peer", 4033)
    assert way(4020, peer=4000) == TransferPlan("peer")


@given(st.integers(1, 5000), st.dictionaries(st.sampled_from(["decode", "peer"]), st.integers(0, 150)))
def test_a_fetch_ends_where_a_hybrid_keeps_it(length, units):
    held = {name: min(count, (length - 1) // 32) * 32 for name, count in units.items()}
    found = way(length, **held)
    if found.source:
        assert found.source != found.computer
        assert max(held.values()) + 1 < found.fetched < length
        assert (found.fetched - 1) % 32 == 0


def test_a_prompt_with_an_image_is_cut_only_around_it():
    prompt = Prompt(CHAT_PATH, CHAT, Tokens.of(list(range(100))), media=(Media(40, 50, 0xCA7),))
    assert [prompt.can_cut(count) for count in (40, 41, 49, 50)] == [True, False, False, True]
    assert (prompt.cut(40).path, json.loads(bytes(prompt.cut(40).body["prompt"]))) == (
        COMPLETIONS_PATH,
        list(range(40)),
    )
    assert prompt.cut(60).body["truncate_prompt_tokens"] == 60
    assert not {"stop", "truncate_prompt_tokens"} & prompt.cut(100).body.keys()
    assert prompt.whole(500).body == CHAT | {"max_tokens": 400}
    assert prompt.identity != Prompt(CHAT_PATH, CHAT, prompt.tokens, media=(Media(40, 50, 0xD09),)).identity


def test_each_team_has_a_salt_of_its_own():
    server = VllmServer(Target("worker", "http://worker", "", None, None, {}))
    assert server.salt("search") == server.salt("search") != server.salt("ads")


def test_gauges():
    gauges = MetricsPage(
        'vllm:cache_config_info{block_size="256",kv_cache_size_tokens="1000",prefix_match_unit="None"} 1.0\n'
        'vllm:kv_cache_usage_perc{engine="0",model_name="a} b"} 0.75\n'
        'vllm:num_requests_waiting{engine="0"} 3.0\n'
        'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 3.0\n'
    ).of()
    assert (gauges.unit, gauges.free_tokens, gauges.waiting, gauges.has_nixl) == (256, 250, 3, False)


@pytest.mark.parametrize(("offloaded", "kept"), [("None", 1000), ("800", 1000), ("5000", 5000)])
def test_host_memory_counts_only_where_it_is_the_larger(offloaded, kept):
    page = 'vllm:cache_config_info{kv_cache_size_tokens="1000"} 1.0\n'
    page += f'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{offloaded}",engine="0"}} 1.0\n'
    assert MetricsPage(page).of().kept_tokens == kept


def test_a_long_label_is_read_in_linear_time():
    """Otherwise this would take hours, and so meet the test's timeout."""
    assert MetricsPage(f'vllm:cache_config_info{{x="{"a" * 2**20}",block_size="32"}} 1').of().unit == 32


def test_each_rank_has_its_own_samples_and_those_of_no_rank():
    page = MetricsPage(
        "process_start_time_seconds 7\n"
        + "".join(f'vllm:num_requests_running{{engine="{rank}"}} {rank + 1}\n' for rank in range(3))
    )
    assert [page.of(rank).running for rank in (0, 2, 5, None)] == [1, 3, 0, 6]
    assert (page.ranks, page.of(2).started) == (3, "7.0")


async def test_ranks_share_the_failure_of_a_page(monkeypatch):
    monkeypatch.setattr("cairn_engines.vllm.server._PAGE_S", 60)
    monkeypatch.setattr(VllmServer, "read", read := AsyncMock(return_value=b"vllm:num_requests_running x\n"))
    for server in [VllmServer(Target("worker", "http://worker", "", None, None, {}, rank)) for rank in range(3)]:
        with pytest.raises(ValueError, match="'x'"):
            await server._recent_metrics()
    assert read.await_count == 1


def test_a_page_with_more_samples_than_a_server_has_is_refused():
    with pytest.raises(TooLarge, match="16,384 samples"):
        MetricsPage("kv_cache_usage_perc 0\n" * 16_385)


def test_a_size_that_no_server_has_is_refused():
    with pytest.raises(ValueError, match="offload_tokens"):
        MetricsPage(f'vllm:cache_config_info{{cpu_kv_cache_size_tokens="{"9" * 400}"}} 1').of()


@pytest.mark.parametrize("tokens", [0, 10**9])
def test_a_block_does_not_decide_how_much_a_router_allocates(tokens):
    assert MetricsPage(f'vllm:cache_config_info{{block_size="{tokens}"}} 1').of().unit == 16
