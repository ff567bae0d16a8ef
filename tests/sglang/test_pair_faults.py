"""Either half of a pair fails. Left alone, the other would wait for it for 300 s."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import openai
import pytest
import requests

from tests.rigs.agent import Agent, sdk, words
from tests.rigs.services import eventually
from tests.rigs.sglang.servers import route_over, servers_of, sglang_manifest
from tests.rigs.tap import Cut, tap

LIMIT_S = 15
SIDES = {"prefill": "decode", "decode": "prefill"}


@contextmanager
def frozen(server):
    server.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)


def is_left_idle(server):
    return eventually(lambda: not server.open_requests(), timeout_s=LIMIT_S, every_s=0.2)


def all_ready(router):
    return eventually(lambda: all(worker["ready"] for worker in router.workers()))


def requests_on(router, server):
    """By the router's count. A server's own is only written between two steps."""
    gauge = rf'^cairn_worker_active_requests{{.*{server.url[7:]}"}} (.+)'
    return float(re.search(gauge, requests.get(f"{router.url}/metrics").text, re.MULTILINE)[1])


def long_reply(router):
    agent = Agent(router.url)
    agent.messages.append({"role": "user", "content": words(10)})
    body = agent.request(stream=True, max_tokens=1500, extra_body={"ignore_eos": True})
    return sdk(router.url).chat.completions.create(**body)


@pytest.mark.parametrize("side", SIDES)
def test_a_frozen_half_costs_the_client_seconds_and_leaves_nothing_on_the_other(running, side):
    pair = running("dense")
    failing, other = getattr(pair, side), getattr(pair, SIDES[side])
    agent = Agent(pair.router.url)
    # The tap freezes it just as the request reaches it, when the other half has the request too.
    with tap(failing) as proxy, route_over([proxy, other]) as router, frozen_on_request(proxy, failing):
        agent.url, started_at = router.url, time.monotonic()
        with pytest.raises(openai.InternalServerError, match=f"{proxy.url[7:]} failed. It stopped answering"):
            agent.say()
        assert time.monotonic() - started_at < LIMIT_S
        assert is_left_idle(other)
    all_ready(pair.router)
    assert Agent(pair.router.url).say().prefill_worker


@contextmanager
def frozen_on_request(proxy, server):
    thawed = threading.Event()

    def freeze(_):
        server.signal(signal.SIGSTOP)
        thawed.wait()
        raise Cut  # The tap would not pass on that the router has left.

    proxy.before_chat = freeze
    try:
        yield
    finally:
        server.signal(signal.SIGCONT)
        thawed.set()


@pytest.mark.parametrize("side", SIDES)
def test_a_half_that_refuses_leaves_nothing_on_the_other(running, side):
    pair = running("dense")
    other = getattr(pair, SIDES[side])

    def spoil(body):
        eventually(other.open_requests)
        body["top_p"] = 7

    with tap(getattr(pair, side)) as proxy, route_over([proxy, other]) as router:
        proxy.before_chat = spoil
        with pytest.raises(openai.BadRequestError, match="top_p"):
            Agent(router.url).say()
        assert is_left_idle(other)


def test_a_client_that_leaves_ends_both_halves(running):
    pair = running("dense")
    all_ready(pair.router)
    agent = Agent(pair.router.url, words(12_000))
    with pytest.raises(openai.APITimeoutError):
        agent.say(timeout=2)
    assert is_left_idle(pair.decode)
    assert is_left_idle(pair.prefill)


def test_a_reply_outlives_a_frozen_prefill_worker(running):
    pair = running("dense")
    all_ready(pair.router)
    with long_reply(pair.router) as stream:
        next(stream)
        with frozen(pair.prefill):
            eventually(lambda: not any(worker["ready"] for worker in pair.router.workers()))
            time.sleep(7)  # It now counts as hung.
            assert list(stream)[-1].choices[0].finish_reason == "length"
    all_ready(pair.router)


def test_a_killed_half_is_replaced_by_another_and_the_last_gives_a_clear_error(running):
    pair = running("dense")
    with (
        servers_of(sglang_manifest("dense")) as spares,
        route_over([pair.prefill, pair.decode, *spares]) as router,
        ThreadPoolExecutor() as pool,
    ):
        # A conversation stays on its prefill worker, and its replies go to whichever decode worker has less to do.
        agent = Agent(router.url)
        with long_reply(router) as stream:
            next(stream)
            busy = stream.response.headers["x-cairn-worker"]
            steps = [agent.say(max_tokens=1) for _ in range(3)]
        assert len({step.prefill_worker for step in steps}) == 1
        assert busy not in {step.worker for step in steps}

        for spare, survivor, field in zip(
            spares, (pair.prefill, pair.decode), ("prefill_worker", "worker"), strict=True
        ):
            is_left_idle(spare)
            answers = [pool.submit(Agent(router.url, words(2500)).say, max_tokens=2) for _ in range(4)]
            eventually(partial(requests_on, router, spare))
            spare.signal(signal.SIGKILL)
            assert survivor.url[7:] in {getattr(answer.result(), field) for answer in answers}
            assert is_left_idle(pair.prefill)
            assert is_left_idle(pair.decode)

        with frozen(pair.decode):
            eventually(lambda: not any(worker["ready"] for worker in router.workers()))
            with pytest.raises(openai.InternalServerError, match="No pair of a prefill and a decode worker"):
                agent.say()
    all_ready(pair.router)
