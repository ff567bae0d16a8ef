"""The first promise: a turn waits only for its new tokens."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.rigs.agent import FRAME, Agent, Engines, counter, words
from tests.rigs.facade import Handler, serving
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import CAIRN, cairn_route, cairn_up, eventually, manifest, stock_servers

SHORT = "--conversations 2 --turns 2 --steps 2"
OTHER_SIZES = "--conversations 3 --system-tokens 200 --turns 2 --user-tokens 9 --steps 4 --result-tokens 60"
LARGE = "--conversations 1 --system-tokens 4000 --turns 2 --user-tokens 1200 --steps 2 --result-tokens 1500"


def bench(endpoint, flags=""):
    script = json.dumps(scripted_model().script)
    command = [*CAIRN, "bench", "agent", "--url", endpoint.url, "--script", script, "--json", *flags.split()]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def assert_at_the_floor(summary):
    assert 0.8 <= summary["user_turns"]["waited_over_floor"] <= 1.15
    assert 0.9 <= summary["tool_steps"]["waited_over_floor"] <= 1.05


@pytest.mark.slow
def test_the_standard_workload(endpoint):
    summary = bench(endpoint)
    assert_at_the_floor(summary)
    assert (summary["user_turns"]["requests"], summary["tool_steps"]["requests"]) == (8, 36)


def test_the_standard_workload_with_a_prefill_pool(up_with_prefill):
    summary = bench(up_with_prefill)
    assert_at_the_floor(summary)
    assert summary["first_turns"]["handed_over"] >= 1
    assert summary["tool_steps"]["handed_over"] == 0


@pytest.mark.slow
def test_tool_steps_through_the_prefill_pool():
    with cairn_up(manifest(prefill={"replicas": 1, "minTokens": 100})) as up:
        summary = bench(up, SHORT)
    assert_at_the_floor(summary)
    assert summary["tool_steps"]["handed_over"] == summary["tool_steps"]["requests"] == 8


@pytest.mark.parametrize(
    "flags",
    [
        f"{SHORT} --drift",
        OTHER_SIZES,
        SHORT + ' --drift --extra-body {"chat_template_kwargs":{"preserve_thinking":true}}',
    ],
    ids=["drift", "other sizes", "drift with reasoning preserved"],
)
@pytest.mark.slow
def test_other_workloads(endpoint, flags):
    assert_at_the_floor(bench(endpoint, flags))


@pytest.mark.slow
def test_large_messages_with_drift_through_the_prefill_pool(up_with_prefill):
    summary = bench(up_with_prefill, f"{LARGE} --drift")
    assert_at_the_floor(summary)
    assert summary["user_turns"]["handed_over"] == 1


@pytest.mark.slow
def test_a_stock_server_that_clears_its_idle_slots():
    with stock_servers(1, "--unified") as [server], cairn_route([server.url]) as route:
        assert_at_the_floor(bench(route, SHORT))


@pytest.mark.slow
def test_without_prefill_ahead_the_stripped_loop_is_reported_as_waited():
    with cairn_up(manifest(decode={"replicas": 1}, checkpoints={"prefillAhead": False})) as up:
        engines = Engines(up)
        summary = bench(up, f"{SHORT} --pause 0.5")
        assert summary["user_turns"]["waited_tokens"] > 2 * (2 * 400)
        assert summary["user_turns"]["waited_over_floor"] > 15
        assert summary["tool_steps"]["waited_over_floor"] <= 1.05
        before = engines.settled()
        agent = Agent(up.url)
        waited = agent.say(call=True).waited + agent.give_result().waited + agent.say().waited
        assert engines.settled() - before == waited


@pytest.mark.parametrize("name", ["up", "up_with_prefill", "route"])
def test_the_engines_counters_agree_with_what_is_reported(name, request):
    endpoint = request.getfixturevalue(name)
    engines, agent = Engines(endpoint), Agent(endpoint.url, words(1200))
    before = engines.settled()

    # Each reply is a tool call, which gets no job for half a second, so the count is read before any starts.
    def check(step, new_tokens):
        nonlocal before
        assert engines.computed() - before == step.waited <= new_tokens + FRAME
        before += step.waited

    check(first := agent.say(call=True), first.prompt_tokens)
    check(agent.give_result(1100, call=True), 1100)
    agent.give_result()
    before = engines.settled()
    check(agent.say(call=True), 40)


def test_a_turn_that_joins_a_running_job_reports_the_rest_as_waited(endpoint):
    engines, agent = Engines(endpoint), Agent(endpoint.url)
    agent.say(call=True)
    started = engines.computed()
    started += agent.give_result(12_000).waited
    eventually(lambda: counter(engines.urls, "requests_processing", engines.token))

    step = agent.say(call=True)
    computed = engines.computed() - started
    assert 12_000 < computed < 12_400, "nothing is computed twice"
    assert 1000 < step.waited <= computed


class StallsJobs(Handler):
    def do_GET(self):
        self.relay(requests.get(self.server.upstream + self.path))

    def do_POST(self):
        if self.path == "/completion":
            self.server.stalled.set()
            self.server.ended.wait()
        else:
            super().do_POST()


@pytest.mark.parametrize("call", [False, True])
def test_a_turn_that_overtakes_a_job_still_counts_what_the_worker_held(stock, call):
    events = {"stalled": threading.Event(), "ended": threading.Event()}
    with serving(StallsJobs, upstream=stock[0], fault=None, bodies=[], **events) as proxy:
        try:
            with cairn_route([proxy.url]) as route:
                agent = Agent(route.url)
                agent.say(call=call)
                assert proxy.stalled.wait(30)
                step = agent.give_result(40) if call else agent.say(40)
        finally:
            proxy.ended.set()
    assert (step.waited < 150, step.cause) == (True, "hit" if call else "reasoning-stripped")


@pytest.fixture
def fresh():
    """With nothing that other tests have left in its workers, or taught its router."""
    with cairn_up(manifest()) as up:
        yield up


def test_a_shared_system_prompt_is_fetched_from_a_peer_or_computed_once(fresh):
    system, engines = words(2000), Engines(fresh)
    before = engines.settled()
    first = Agent(fresh.url, system).say(call=True)
    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(lambda _: Agent(fresh.url, system).say(call=True), range(4)))
    assert {step.worker for step in steps} - {first.worker}
    assert max(step.waited for step in steps) <= 40 + FRAME
    assert engines.settled() - before < 2 * 2000


def test_a_cold_request_reuses_nothing_and_disturbs_nothing(endpoint):
    agent = Agent(endpoint.url)
    agent.say(call=True)
    twin = Agent(endpoint.url)
    twin.messages = list(agent.messages)
    cold = twin.give_result(headers={"x-cairn-cold": "1"})
    assert cold.waited == cold.prompt_tokens
    assert agent.give_result().waited <= 100 + FRAME
