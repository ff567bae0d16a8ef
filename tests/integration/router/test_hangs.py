"""Parts that neither work nor die."""

import json
import resource
import time
from http.server import BaseHTTPRequestHandler

import pytest
import requests

from tests.rigs.agent import FRAME, Agent, words
from tests.rigs.delay import delaying
from tests.rigs.facade import serving
from tests.rigs.services import cairn_route, eventually, manifest
from tests.rigs.stack import stack

ENDLESS = {"model": "scripted", "messages": [{"role": "user", "content": "Go"}], "ignore_eos": True, "stream": True}
# With log-probabilities no other worker can go on, so the error shows when the first is given up.
ENDLESS |= {"logprobs": True, "top_logprobs": 1}


@pytest.fixture(scope="module")
def running():
    with stack(manifest(model={"contextLength": 65536}, prefill={"replicas": 1, "minTokens": 500})) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    eventually(running.is_whole)
    return running


def test_a_frozen_workers_stream_ends_with_an_error_and_its_other_turns_go_elsewhere(cluster):
    agent = Agent(cluster.url, headers={"x-session-id": words(8)})
    home = agent.say(call=True).worker
    url = f"{cluster.url}/v1/chat/completions"
    with requests.post(url, json=ENDLESS, headers=agent.headers, stream=True, timeout=60) as stream:
        assert stream.headers["x-cairn-worker"] == home
        with cluster.workers[home].frozen():
            assert agent.give_result().worker != home
            last = [line for line in stream.iter_lines() if line][-1]
            assert not cluster.seen_by(cluster.routers[0])[home]["ready"]
    error = json.loads(last.removeprefix(b"data: "))["error"]
    assert (error["code"], "stopped answering" in error["message"]) == (503, True)
    eventually(cluster.is_whole)


@pytest.mark.slow
def test_a_frozen_worker_that_has_left_the_catalog_is_given_up_too(cluster):
    with requests.post(f"{cluster.url}/v1/chat/completions", json=ENDLESS, stream=True, timeout=60) as stream:
        entry = cluster.entries[name := stream.headers["x-cairn-worker"]]
        with cluster.workers[name].frozen():
            cluster.remove(name)
            assert b'"code":503' in [line for line in stream.iter_lines() if line][-1]
    cluster.entries[name] = entry


@pytest.mark.slow
def test_decode_gives_up_a_frozen_prefill_worker_and_computes_for_itself(cluster):
    with cluster.workers["prefill-0"].frozen():
        step = Agent(cluster.url, words(600)).say(max_tokens=1)
    assert (step.prefill_worker, step.waited) == (None, step.prompt_tokens)
    assert "the hand-over from" in cluster.workers[step.worker].output


@pytest.mark.parametrize("room_bytes", [0, 20_000])
def test_a_full_disk_costs_only_time(cluster, room_bytes):
    agent, processes = Agent(cluster.url, words(600)), [worker.process for worker in cluster.workers.values()]
    unlimited = processes[0].rlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (room_bytes, unlimited[1]))
    try:
        agent.say(call=True)
        step = agent.give_result(call=True)
        assert step.waited == step.prompt_tokens
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, unlimited)
    agent.give_result(call=True)
    assert agent.give_result(100).waited <= 100 + FRAME
    assert [process.poll() for process in processes] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("delay_s", [0.3, 3])
def test_serving_goes_on_with_a_slow_redis(cluster, delay_s):
    with delaying(cluster.redis.program.port) as proxy:
        router = cluster.add_router(cluster.redis_url.replace(str(proxy.upstream_port), str(proxy.port)))
        eventually(cluster.is_whole)
        proxy.delay_s = delay_s
        eventually(lambda: router.gauges("cairn_redis_up")[None] == (delay_s < 1))
        agent = Agent(router.url)
        assert len({agent.say(call=True).worker, agent.give_result(call=True).worker, agent.give_result().worker}) == 1
        proxy.delay_s = 0
        eventually(lambda: router.gauges("cairn_redis_up")[None])
        cluster.routers.pop().kill()


class Torrent(BaseHTTPRequestHandler):
    """No real engine is fast enough to fill every buffer in a moment."""

    def do_GET(self):
        self.send_response(200 if self.path == "/v1/models" else 404)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "scripted"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        event = b'data: {"padding": "%s", "choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n' % (b"a" * 10_000)
        while self.server.sent < 100e6:
            self.server.sent += self.wfile.write(event)
        self.server.sent += self.wfile.write(b'data: {"choices": [{"index": 0, "finish_reason": "stop"}]}\n\n')
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


def test_a_reader_that_stops_holds_its_worker_back_and_loses_nothing():
    def stands_still():
        before = worker.sent
        time.sleep(1)
        return before == worker.sent

    with serving(Torrent, sent=0) as worker, cairn_route([worker.url]) as route:
        stream = requests.post(f"{route.url}/v1/chat/completions", json=ENDLESS, stream=True)
        eventually(stands_still)
        assert worker.sent < 40e6, "the sockets' buffers hold a few MB"
        assert sum(map(len, stream.iter_content(2**16))) == worker.sent + len(b"data: [DONE]\n\n")
