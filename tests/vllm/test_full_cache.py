"""More agents than fit in the KV cache, on a real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import requests
from msgspec import json

from cairn_bench.workload import FULL_CACHE, READ_TOOL
from cairn_cli.explain import explain_request, explain_slowest
from cairn_store.holds import Hold
from tests.benchmarks.full_cache import run
from tests.rigs.agent import sdk, words
from tests.rigs.services import eventually
from tests.rigs.vllm.servers import route_over, servers_of, settled, small_cache_manifest


@pytest.fixture(scope="module")
def servers():
    with servers_of(small_cache_manifest(16_384), "decode", token="") as started:
        yield started


def metric(router, name):
    lines = requests.get(f"{router.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def test_a_batch_computes_little_twice_and_a_person_passes_it(servers):
    with route_over(servers) as router, ThreadPoolExecutor() as pool:
        batch = pool.submit(asyncio.run, run([router], servers, replace(FULL_CACHE, seed=1)))
        eventually(lambda: metric(router, "cairn_room_wanted_tokens"))
        messages = [{"role": "system", "content": words(1000)}, {"role": "user", "content": words(20)}]
        asked = sdk(router.url).chat.completions.create(model="scripted", messages=messages, max_tokens=1)
        assert batch.result().computed_over_new <= 1.6

        records = {one["id"]: one["seconds"] for one in requests.get(f"{router.url}/admin/requests?limit=500").json()}
        assert records[asked._request_id]["room"] is None
        longest = max(records, key=lambda name: records[name]["room"] or 0)
        assert "waiting for room in a full KV cache" in explain_request(router.url, longest)
        assert "\nroom " in explain_slowest(router.url, None, "1h")
        waited_s = sum(seconds["room"] or 0 for seconds in records.values())
        assert metric(router, "cairn_room_wait_seconds_total") == pytest.approx(waited_s)
        assert metric(router, "cairn_room_wanted_tokens") == 0


PADDING = "x" * 400_000
PADDED = {
    "chat": ("chat/completions", {"tools": [READ_TOOL | {"unused": PADDING}], "tool_choice": "none"}),
    "choices": ("chat/completions", {"tools": [READ_TOOL | {"unused": PADDING}], "tool_choice": "none", "n": 2}),
    "truncated": ("completions", {"prompt": [words(5000)] * 4, "truncate_prompt_tokens": 10}),
}


@pytest.mark.parametrize("name", PADDED)
def test_a_request_holds_the_room_that_it_takes_and_not_its_bytes(servers, name):
    path, fields = PADDED[name]
    chat = {} if "prompt" in fields else {"messages": [{"role": "user", "content": "hi"}]}
    body = {"model": "scripted", "max_tokens": 300, "ignore_eos": True} | chat | fields
    with route_over(servers) as router, ThreadPoolExecutor() as pool:
        redis, reply = router.redis(), pool.submit(requests.post, f"{router.url}/v1/{path}", json=body)
        eventually(lambda: servers[0].metric("num_requests_running") or reply.done(), every_s=0.01)
        holds = [json.decode(hold, type=Hold) for key in redis.scan_iter("*:holds:*") for hold in redis.hvals(key)]
        assert reply.result().ok, reply.result().text
        [hold] = holds
        assert hold.tokens == pytest.approx(reply.result().json()["usage"]["prompt_tokens"], abs=512)


def test_a_prompt_that_fits_in_no_cache_is_refused_without_a_wait_but_padding_passes_no_queue(servers):
    with route_over(servers) as router, ThreadPoolExecutor() as pool:

        def ask(tokens, **fields):
            body = {"model": "scripted", "messages": [{"role": "user", "content": words(tokens)}], "max_tokens": 1}
            return requests.post(f"{router.url}/v1/chat/completions", json=body | fields)

        running = [pool.submit(ask, 3000, max_tokens=400, ignore_eos=True) for _ in range(4)]
        eventually(lambda: servers[0].metric("num_requests_running") == 4)
        assert ask(50_000).json()["error"]["code"] == "context_length_exceeded"
        assert not any(one.done() for one in running)
        padded = pool.submit(ask, 3000, **PADDED["chat"][1])
        eventually(lambda: 3000 < metric(router, "cairn_room_wanted_tokens") < 4000)
        assert all(one.result().ok for one in [*running, padded])


def test_a_greedy_beam_search_is_counted_and_served(servers):
    with route_over(servers) as router:
        asked = {"model": "scripted", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}
        reply = sdk(router.url).chat.completions.create(
            **asked, n=2, temperature=0, extra_body={"use_beam_search": True}
        )
    assert len(reply.choices) == 2


def test_a_turn_that_its_decode_server_has_evicted_is_fetched_from_the_prefill_server():
    resource = small_cache_manifest(16_384)
    resource["spec"] |= {"prefill": {"replicas": 1}, "checkpoints": {"prefillAhead": False}}
    with (
        servers_of(resource, "prefill", "decode") as (prefill, decode),
        route_over([decode], [prefill]) as router,
    ):

        def write_to(server, prompts):
            for _ in range(prompts):
                assert server.post("/v1/completions", {"prompt": words(2000), "max_tokens": 1}).ok
            settled(prefill, decode)

        def transferred_tokens():
            messages.append({"role": "user", "content": words(20 if messages else 2000)})
            reply = sdk(router.url).chat.completions.create(model="scripted", messages=messages, max_tokens=1)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            record = requests.get(f"{router.url}/admin/requests/{reply._request_id}").json()
            assert len(messages) == 2 or record["waited_tokens"] < 200
            return record["transferred_tokens"]

        messages = []
        write_to(decode, 1)
        assert transferred_tokens() > 2000
        write_to(decode, 4)
        assert not transferred_tokens()
        write_to(decode, 10)
        assert transferred_tokens() > 2000
