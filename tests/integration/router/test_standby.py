"""Cairn's own workers are killed under a request, which waits for one that is coming, and goes on there."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests
from msgspec.structs import replace

from cairn_router.scheduling.standby import MAX_HELD
from tests.rigs.continuation import DIALECTS, MARKER, ask_chat, points, question
from tests.rigs.cutter import cutter
from tests.rigs.services import eventually, manifest
from tests.rigs.stack import stack

HELLO = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


@pytest.fixture(scope="module")
def cluster():
    with stack(manifest(decode={"replicas": 1})) as running:
        yield running


@contextmanager
def without_worker(cluster):
    cluster.workers["decode-0"].kill()
    eventually(lambda: not cluster.seen_by(cluster.routers[0])["decode-0"]["ready"])
    try:
        yield
    finally:
        cluster.workers["decode-0"].start()
        eventually(cluster.is_whole)


def ask(cluster):
    return requests.post(f"{cluster.url}/v1/chat/completions", json=HELLO)


def held(cluster):
    return cluster.routers[0].gauges("cairn_held_requests")[None]


def test_requests_wait_for_a_worker_up_to_a_number(cluster):
    with ThreadPoolExecutor(MAX_HELD) as pool:
        with without_worker(cluster):
            waiting = [pool.submit(ask, cluster) for _ in range(MAX_HELD)]
            eventually(lambda: held(cluster) == MAX_HELD)
            refusal = ask(cluster)
        assert {one.result().status_code for one in waiting} == {200}
    assert (refusal.status_code, held(cluster)) == (503, 0)
    assert f"is waiting for a worker to start. The team _admin has {MAX_HELD} requests" in refusal.text


def test_counting_tokens_waits_too(cluster):
    with ThreadPoolExecutor() as pool:
        with without_worker(cluster):
            waiting = pool.submit(requests.post, f"{cluster.url}/v1/messages/count_tokens", json=HELLO)
            eventually(lambda: held(cluster) == 1)
        assert waiting.result().json()["input_tokens"] > 0


def test_a_wait_that_is_too_long_ends_with_what_the_model_waits_for():
    with stack(manifest(model={"maxWaitForWorker": "1s"}, decode={"replicas": 1})) as cluster:
        cluster.workers["decode-0"].kill()
        eventually(lambda: not cluster.seen_by(cluster.routers[0])["decode-0"]["ready"])
        refusal = ask(cluster)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert "is waiting for a worker to start. The request has waited for 1 s" in refusal.text


@pytest.mark.parametrize("count", [6, pytest.param(21, marks=pytest.mark.slow)])
def test_a_reply_goes_on_when_its_only_worker_is_killed_and_comes_back(cluster, count):
    worker, entry = cluster.workers["decode-0"], cluster.entries["decode-0"]

    def restart(_):
        worker.kill()
        worker.start()

    def point_at(url):
        cluster.entries["decode-0"] = replace(entry, url=url)
        eventually(lambda: cluster.seen_by(cluster.routers[0])["decode-0"]["url"] == url and cluster.is_whole())

    with cutter([worker.url], MARKER) as proxy:
        point_at(proxy.urls[0])
        try:
            asked, proxy.on_cut = question(), restart
            whole = {one: one(cluster.url, asked) for one in DIALECTS}
            assert len(whole[ask_chat]["calls"]) == 2
            for number, point in enumerate(points(proxy.events, count, seed=count)):
                one, proxy.cuts[:] = DIALECTS[number % len(DIALECTS)], [point]
                assert (one(cluster.url, asked), proxy.cuts) == (whole[one], []), f"after {point} events"
        finally:
            point_at(worker.url)
