"""Whatever happens around a hand-over, the answer is right. It is compared with a cold run's."""

import copy
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import requests

from tests.rigs.agent import Agent, words
from tests.rigs.services import eventually
from tests.rigs.tap import Cut, handle_in, tap
from tests.rigs.vllm.agent import probe, waited
from tests.rigs.vllm.servers import route_over, runs_a_job


@pytest.fixture
def tapped(pair):
    """A router, and the tap in front of decode."""
    with tap(pair.decode) as decode, pair.route(decode) as router:
        yield router, decode
    handles = list(filter(None, map(handle_in, decode.bodies)))
    assert len(handles) == len(set(handles)) > 0


def long_question(pair, router):
    agent = pair.agent(router)
    agent.messages.append({"role": "user", "content": words(400)})
    return agent


def once(action):
    first = threading.Lock()
    return lambda *arguments: first.acquire(blocking=False) and action(*arguments)


@contextmanager
def frozen(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)


def expired(server):
    return server.metric("nixl_num_kv_expired_reqs_total")


def assert_released(server, expired_before):
    eventually(lambda: not server.metric("kv_cache_usage_perc"))
    assert expired(server) == expired_before


@pytest.mark.smoke
def test_history_is_edited_while_a_handle_is_live(pair, tapped):
    router, decode = tapped
    agent = pair.agent(router)
    agent.say(100)
    pair.settled()
    agent.messages.append({"role": "user", "content": words(600)})
    edited, live, over = copy.deepcopy(agent), threading.Event(), threading.Event()
    edited.messages[1]["content"] = words(100)
    decode.before_handle = once(lambda: (live.set(), over.wait(15)))
    with ThreadPoolExecutor() as threads:
        original = threads.submit(probe, agent)
        assert live.wait(120)
        response = probe(edited)
        over.set()
    assert "x-cairn-prefill-worker" in response.headers
    pair.assert_right(edited, response)
    pair.assert_right(agent, original.result())


@pytest.mark.parametrize("moment", ["before it read", "after it read"])
def test_decode_fails_with_the_handle(pair, tapped, moment):
    router, decode = tapped
    agent, before = long_question(pair, router), expired(pair.prefill)

    def cut(response=None):
        if response:
            next(response.iter_lines())
        raise Cut

    setattr(decode, "before_handle" if moment == "before it read" else "after_handle", once(cut))
    response = probe(agent)
    assert "x-cairn-prefill-worker" not in response.headers
    assert waited(response) == response.json()["usage"]["prompt_tokens"]
    pair.assert_right(agent, response)
    assert_released(pair.prefill, before)


@pytest.mark.parametrize("client", ["waits", pytest.param("leaves", marks=pytest.mark.only("hybrid"))])
def test_a_handle_expires_before_decode_reads_it(pair, tapped, client):
    router, decode = tapped
    agent, before = long_question(pair, router), expired(pair.prefill)

    def stall():
        eventually(lambda: expired(pair.prefill) > before, timeout_s=120)
        # With no prefix left to keep, the next prompts take the handle's blocks.
        assert pair.prefill.post("/reset_prefix_cache").ok
        for _ in range(2):
            pair.prefill.post("/v1/completions", {"prompt": words(300), "max_tokens": 1})

    decode.before_handle = once(stall)
    if client == "waits":
        pair.assert_right(agent, probe(agent))
    else:
        with pytest.raises(requests.Timeout):
            requests.post(f"{router.url}/v1/chat/completions", json=Agent.request(agent), timeout=15)
    eventually(lambda: "its cache is no longer used" in router.output)
    pair.assert_right(agent, probe(agent))


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_cache_is_reset(pair, router, role):
    agent = pair.agent(router, 300)
    assert agent.say(call=True).prefill_worker
    pair.settled()
    assert getattr(pair, role).post("/reset_prefix_cache").ok
    before = pair.settled()
    call_id = agent.messages[-1]["tool_calls"][0]["id"]
    agent.messages.append({"role": "tool", "tool_call_id": call_id, "content": words(520)})
    response = probe(agent)
    assert waited(response) >= pair.prefill.computed() + pair.decode.computed() - before - 64
    pair.assert_right(agent, response)


def test_caches_are_reset_while_a_handle_is_live(pair, tapped):
    router, decode = tapped
    decode.before_handle = once(lambda: [one.post("/reset_prefix_cache") for one in (pair.prefill, pair.decode)])
    agent = long_question(pair, router)
    pair.assert_right(agent, probe(agent))


def test_prefill_hangs_after_it_gave_the_handle(pair, tapped):
    router, decode = tapped
    agent = long_question(pair, router)
    decode.before_handle = once(lambda: pair.prefill.signal(signal.SIGSTOP))
    try:
        response = probe(agent)
    finally:
        pair.prefill.signal(signal.SIGCONT)
    assert "x-cairn-prefill-worker" not in response.headers
    pair.assert_right(agent, response)


def test_prefill_hangs_before_it_computes(pair, router):
    agent = long_question(pair, router)
    with frozen(pair.prefill):
        response = probe(agent)
    pair.assert_right(agent, response)


@pytest.mark.only("hybrid")
def test_a_request_that_only_decodes_engine_refuses(pair, tapped):
    router, _ = tapped
    before = expired(pair.prefill)
    for agent in (long_question(pair, router), Agent(router.url, "Be brief.")):
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            agent.say(1, logprobs=True, top_logprobs=99)
    assert_released(pair.prefill, before)


@pytest.mark.only("hybrid")
def test_a_turn_does_not_wait_for_the_job_of_a_worker_that_hangs(pair):
    with route_over([pair.prefill, pair.decode]) as router:
        agent = pair.agent(router)
        agent.say(call=True)
        last = agent.give_result(3000)
        [home] = [server for server in (pair.prefill, pair.decode) if last.worker in server.url]
        eventually(lambda: runs_a_job(router), every_s=0.01)
        with frozen(home):
            eventually(lambda: not all(worker["ready"] for worker in router.workers()))
            assert agent.say().worker != last.worker


@pytest.mark.parametrize("fields", [{}, {"logprobs": True, "top_logprobs": 99}], ids=["sound", "refused by the engine"])
def test_a_client_leaves_between_prefill_and_decode(pair, tapped, fields):
    router, decode = tapped
    body = json.dumps(Agent.request(long_question(pair, router), logit_bias={}, **fields)).encode()
    before, between = expired(pair.prefill), threading.Event()
    decode.before_handle = once(lambda: (between.set(), time.sleep(2)))
    with socket.create_connection(("127.0.0.1", int(router.url.rpartition(":")[2]))) as client:
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
        )
        assert between.wait(120)
        assert pair.prefill.metric("kv_cache_usage_perc")
    assert_released(pair.prefill, before)
    pair.settled()


@pytest.mark.only("hybrid")
def test_where_transfers_are_slow_turns_go_straight_to_decode(pair):
    with tap(pair.decode) as decode, pair.route(decode, min_tokens=100) as router:

        def turn():
            body = {"model": "scripted", "messages": [{"role": "user", "content": words(150)}], "max_tokens": 1}
            response = requests.post(f"{router.url}/v1/chat/completions", json=body)
            assert response.ok
            return "x-cairn-prefill-worker" in response.headers

        def stall():
            """Over TCP, a read needs its source to run."""
            pair.prefill.signal(signal.SIGSTOP)
            threading.Timer(3, pair.prefill.signal, [signal.SIGCONT]).start()

        assert [turn() for _ in range(4)] == [True] * 4
        assert not any("note" in worker for worker in router.workers())
        decode.before_handle = stall
        assert not all(turn() for _ in range(6))
        [note] = [worker["note"] for worker in router.workers() if "note" in worker]
        assert "times as long as computing" in note
        eventually(lambda: router.redis().keys("cairn:v1:slow-transfers:*"))
