from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest
import requests

from tests.rigs.agent import Agent, counter, sdk, words
from tests.rigs.facade import facade
from tests.rigs.services import cairn_route, cairn_up, eventually, manifest

ENDLESS = {"model": "scripted", "messages": [{"role": "user", "content": "Go"}], "ignore_eos": True}


@pytest.fixture(scope="module")
def breakable():
    with cairn_up(manifest(prefill={"replicas": 1, "minTokens": 500})) as up:
        yield up


@pytest.fixture
def whole(breakable):
    eventually(lambda: all(worker["ready"] for worker in breakable.workers()))
    return breakable


@contextmanager
def dead(up, word):
    """Its successor is frozen before it listens, since a restart can be quicker than the router's next probe."""
    process = up.child(word)
    process.kill()
    successor = eventually(lambda: (child := up.child(word)) != process and child, every_s=0.01)
    successor.suspend()
    try:
        yield
    finally:
        successor.resume()


def is_ready(up, name):
    return next(worker["ready"] for worker in up.workers() if worker["name"] == name)


def test_a_dead_workers_turn_goes_to_another_and_the_worker_comes_back(whole):
    agent = Agent(whole.url)
    home = agent.say(call=True).worker
    with dead(whole, home):
        assert agent.give_result().worker != home
        assert not is_ready(whole, home)
    eventually(lambda: is_ready(whole, home))
    assert home in {Agent(whole.url).say(max_tokens=1).worker for _ in range(4)}
    assert f"{home} was killed by SIGKILL, and is being restarted" in whole.output


def test_decode_serves_alone_when_prefill_is_dead(whole):
    assert Agent(whole.url, words(600)).say(max_tokens=1).prefill_worker == "scripted-prefill-0"
    with dead(whole, "scripted-prefill-0"):
        step = Agent(whole.url, words(600)).say(max_tokens=1)
        assert (step.prefill_worker, step.waited) == (None, step.prompt_tokens)
        eventually(lambda: not is_ready(whole, "scripted-prefill-0"))


def test_a_stream_whose_worker_dies_ends_well_on_another(whole):
    body = ENDLESS | {"stream": True, "max_tokens": 3000}
    with (
        requests.post(f"{whole.url}/v1/chat/completions", json=body, stream=True) as response,
        dead(whole, name := response.headers["x-cairn-worker"]),
    ):
        assert [line for line in response.iter_lines() if line][-1] == b"data: [DONE]"
        eventually(lambda: not is_ready(whole, name))
    record = requests.get(f"{whole.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert (record["continued_from"], record["completion_tokens"]) == ([name], 3000)


def test_serving_goes_on_without_redis_which_is_restarted_and_gets_the_catalog_again(whole):
    redis = whole.child("redis-server")
    redis.suspend()
    try:
        agent = Agent(whole.url)
        assert len({agent.say(call=True).worker, agent.give_result(call=True).worker, agent.give_result().worker}) == 1
    finally:
        redis.kill()
    eventually(lambda: whole.child("redis-server") not in (None, redis))
    eventually(lambda: whole.redis().exists("cairn:v1:catalog"))
    eventually(lambda: Agent(whole.url).say(max_tokens=1) and whole.redis().keys("cairn:v1:conversation:*"))


def test_redis_holds_no_text_and_every_record_expires(up):
    agent = Agent(up.url, "the-secret-system-prompt", {"x-session-id": "the-secret-session"})
    agent.say(call=True)
    agent.give_result()
    agent.say(max_tokens=1, user="ann")
    redis = up.redis()
    readers = {"string": redis.get, "hash": redis.hgetall, "zset": lambda key: redis.zrange(key, 0, -1)}
    kinds = {key: redis.type(key) for key in redis.keys()}  # noqa: SIM118
    records = {key: readers[kind](key) for key, kind in kinds.items() if kind != "none"}  # Loads expire in moments.
    assert all(key.startswith("cairn:v1:") for key in records)
    usage = {"usage", "usage-users", "usage-month", "usage-expiry", "usage-restored"}
    assert {key.split(":")[2] for key in records if redis.ttl(key) == -1} == {"catalog", "share", *usage}
    assert "secret" not in str(records)
    assert redis.config_get("maxmemory", "maxmemory-policy") == {
        "maxmemory": str(2**30),
        "maxmemory-policy": "volatile-lru",
    }


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work_and_no_one_elses(endpoint, stream):
    urls = [worker["url"] for worker in endpoint.workers()]
    token = endpoint.worker_token

    def running():
        return counter(urls, "requests_processing", token)

    # llama.cpp misses a client's leaving while it streams to another, unless it streams to both.
    url, session = f"{endpoint.url}/v1/chat/completions", {"x-session-id": words(8)}
    with requests.post(url, json=ENDLESS | {"stream": True}, headers=session, stream=True) as neighbour:
        with ThreadPoolExecutor() as pool:
            options = {"json": ENDLESS | {"stream": stream}, "headers": session, "stream": True, "timeout": 2}
            leaver = pool.submit(requests.post, url, **options)
            eventually(lambda: running() == 2)
            if leaver.exception() is None:
                leaver.result().close()
        eventually(lambda: running() == 1, timeout_s=15)
        assert next(neighbour.iter_lines())
    eventually(lambda: running() == 0, timeout_s=15)


@pytest.fixture
def flaky(stock):
    with facade(stock[0]) as one, facade(stock[1]) as other, cairn_route([one.url, other.url]) as route:
        yield route, one, other


@pytest.mark.parametrize("fault", ["500", "headers only"])
def test_a_failure_before_the_first_byte_is_retried(flaky, fault):
    route, bad, good = flaky
    bad.fault = fault
    for _ in range(4):
        request = {"model": "scripted", "messages": [{"role": "user", "content": words(5)}], "max_tokens": 3}
        stream = sdk(route.url).chat.completions.create(**request, stream=True)
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert good.url.endswith(stream.response.headers["x-cairn-worker"])
    assert bad.bodies


def short_question(route):
    request = {"model": "scripted", "messages": [{"role": "user", "content": words(5)}], "max_tokens": 1}
    return requests.post(f"{route.url}/v1/chat/completions", json=request)


def asked_by_clients(server):
    return sum("Count to twenty" not in str(body) for body in server.bodies)


def test_a_worker_that_fails_what_another_serves_is_ejected_and_let_back_in(flaky):
    route, bad, good = flaky
    bad.fault, name = "500", bad.url.removeprefix("http://")
    eventually(lambda: short_question(route).raise_for_status() or not is_ready(route, name), every_s=0.5)
    assert asked_by_clients(bad) == 3
    assert "ejected" in next(worker["note"] for worker in route.workers() if worker["name"] == name)
    bad.fault = None
    eventually(lambda: short_question(route).headers["x-cairn-worker"] == name, every_s=0.3)
    assert is_ready(route, name)

    bad.fault = good.fault = "500"
    assert [short_question(route).status_code for _ in range(5)] == [503] * 5
    assert all(worker["ready"] for worker in route.workers())


def test_a_worker_that_cuts_every_stream_is_ejected(flaky):
    route, bad, _ = flaky
    bad.fault, name = "cut", bad.url.removeprefix("http://")

    def ejected_after_a_stream():
        with suppress(openai.APIError):
            messages = [{"role": "user", "content": words(5)}]
            list(
                sdk(route.url).chat.completions.create(model="scripted", messages=messages, max_tokens=12, stream=True)
            )
        return not is_ready(route, name)

    eventually(ejected_after_a_stream, every_s=0.5)
    assert asked_by_clients(bad) == 3


def test_a_request_that_fails_in_mid_stream_ejects_no_worker_however_often_it_is_retried(flaky):
    route, *servers = flaky
    for server in servers:
        server.fault = "cut Zebulon"
    request = {"model": "scripted", "messages": [{"role": "user", "content": "Zebulon"}], "max_tokens": 12}
    for _ in range(12):
        with pytest.raises(openai.APIError, match="in the middle of the reply"):
            list(sdk(route.url).chat.completions.create(**request, stream=True))
        assert all(worker["ready"] for worker in route.workers())
    assert "ejected" not in route.output


@pytest.mark.parametrize("fault", ["cut", "abort"])
def test_a_stream_that_just_stops_is_an_error_and_is_not_retried(flaky, fault):
    route, *servers = flaky
    for server in servers:
        server.fault = fault
    request = {"model": "scripted", "messages": ENDLESS["messages"], "max_tokens": 12}
    stream = sdk(route.url).chat.completions.create(**request, stream=True)
    with pytest.raises(openai.APIError, match="in the middle of the reply"):
        list(stream)
    assert sum(len(server.bodies) for server in servers) == 1


def test_when_every_worker_fails_the_client_is_told_to_retry(flaky):
    route, *servers = flaky
    for server in servers:
        server.fault = "500"
    request = {"model": "scripted", "messages": [{"role": "user", "content": "Zebulon"}]}
    response = requests.post(f"{route.url}/v1/chat/completions", json=request)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "Zebulon" in response.text
    assert "The request is not sent again, because no other worker of its revision is ready." in response.text
    assert "ServerError(500)" in route.output
    assert "Zebulon" not in route.output
