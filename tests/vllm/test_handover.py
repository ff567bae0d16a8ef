"""State moves over NIXL, in both directions, and no turn waits for what a server has seen."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from cairn_bench.workload import Workload
from tests.rigs.agent import FRAME, words
from tests.rigs.services import eventually
from tests.rigs.vllm.agent import ROUNDING, cold, distance, probe, waited
from tests.rigs.vllm.servers import UNIT, route_over, runs_a_job


def asking(agent, tokens=40):
    agent.messages.append({"role": "user", "content": words(tokens)})
    return agent


@pytest.mark.only("dense")
@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        ("chat/completions", {"min_tokens": 9, "max_tokens": 1}, 400),
        ("completions", {"structured_outputs": {"choice": ["yes"]}, "allowed_token_ids": [1000]}, 503),
    ],
    ids=["refused", "no token is allowed"],
)
def test_a_prompt_is_billed_if_it_was_computed_before_its_request_failed(pair, router, path, fields, status):
    def billed():
        return sum(row["computed_tokens"] for row in requests.get(f"{router.url}/admin/usage").json())

    before = billed()
    text = words(3000)
    prompt = {"prompt": text} if path == "completions" else {"messages": [{"role": "user", "content": text}]}
    assert requests.post(f"{router.url}/v1/{path}", json={"model": "scripted"} | prompt | fields).status_code == status
    eventually(lambda: billed() - before > 1500)


@pytest.mark.smoke
def test_a_long_prompt_is_handed_over_and_gives_a_cold_runs_probabilities(pair, router):
    # How far the control is depends on the texts, and those of `words` depend on which tests ran before.
    agent, text = pair.agent(router), Workload().text
    agent.messages = [
        {"role": "system", "content": text("kept", 3000)},
        {"role": "user", "content": text("question", 40)},
    ]
    before = pair.decode.received(), pair.decode.computed(), pair.decode.metric("nixl_bytes_transferred_sum")
    response = probe(agent)
    usage = response.json()["usage"]
    assert response.headers["x-cairn-prefill-worker"] in pair.prefill.url
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert pair.decode.received() - before[0] >= usage["prompt_tokens"] - 1 > 3000
    assert pair.decode.computed() - before[1] <= 2 * UNIT
    assert pair.decode.metric("nixl_bytes_transferred_sum") > before[2]
    reference = cold(agent)
    assert "x-cairn-prefill-worker" not in reference.headers
    assert distance(response, reference) < ROUNDING

    # The comparison would notice: with the last third of the context kept, and the rest changed, it fails.
    agent.messages[0]["content"] = text("0", 2000) + " " + agent.messages[0]["content"].split(" ", 2000)[-1]
    print("rounding", distance(response, reference), "control", control := distance(probe(agent), reference))
    assert control > 100 * ROUNDING


@pytest.mark.smoke
@pytest.mark.parametrize("result_tokens", [60, 600], ids=["ahead on decode", "ahead through prefill"])
def test_after_a_stripped_tool_loop_a_user_turn_waits_for_its_own_tokens(pair, router, result_tokens):
    agent = pair.agent(router, 400)
    agent.say(call=True)
    agent.give_result(result_tokens, call=True)
    last = agent.give_result(60)
    assert agent.messages[-1]["reasoning"]
    before = pair.settled()
    response = probe(asking(agent))
    computed = pair.prefill.computed() + pair.decode.computed() - before
    assert response.json()["usage"]["prompt_tokens"] < last.prompt_tokens + 200
    assert response.headers["x-cairn-cache"] == "hit"
    assert waited(response) <= 40 + 12 + UNIT  # Its frame is twelve tokens.
    assert waited(response) <= computed <= waited(response) + 2 * UNIT  # with any of the next job
    pair.assert_right(agent, response)


@pytest.mark.parametrize("result_tokens", [300, 600], ids=["on decode", "through prefill"])
def test_slow_tools_leave_only_the_last_step_to_compute_after_the_answer(pair, router, result_tokens):
    agent = pair.agent(router, 400)
    agent.say(call=True)
    for _ in range(3):
        pair.settled()
        step = agent.give_result(result_tokens, call=True)
        assert step.waited <= result_tokens + FRAME + UNIT
    before = pair.settled()
    last = agent.give_result(60)
    assert pair.settled() - before - last.waited < 300
    response = probe(asking(agent))
    assert response.headers["x-cairn-cache"] == "hit"
    assert waited(response) <= 40 + 12 + UNIT
    record = requests.get(f"{router.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert record["ahead_tokens"] > 3 * result_tokens
    pair.assert_right(agent, response)


def test_prefill_starts_from_the_state_that_decode_holds(pair, router):
    agent = pair.agent(router, 20)
    steps = [agent.say(call=True), agent.give_result(200, call=True)]
    assert [step.prefill_worker for step in steps] == [None, None]
    pair.settled()
    before = pair.prefill.received(), pair.prefill.computed()
    agent.messages.append({"role": "tool", "tool_call_id": agent.messages[-1]["tool_calls"][0]["id"]})
    agent.messages[-1]["content"] = words(600)
    response = probe(agent)
    assert "x-cairn-prefill-worker" in response.headers
    assert waited(response) <= 600 + FRAME + UNIT
    assert pair.prefill.received() - before[0] > 200
    assert pair.prefill.computed() - before[1] <= waited(response)
    pair.assert_right(agent, response)


def test_a_short_step_after_a_hand_over_goes_straight_to_decode(pair, router):
    agent = pair.agent(router, 600)
    first, step = agent.say(call=True), agent.give_result(60)
    assert first.prefill_worker
    # A hybrid model keeps nothing of its reply, and an instant tool leaves no time for prefill ahead.
    assert (step.prefill_worker, step.cause) == (None, "hit" if pair.kind == "dense" else "reply-recomputed")
    assert step.waited <= step.prompt_tokens - first.prompt_tokens + UNIT + 2


def test_a_turn_joins_the_job_that_is_running_and_counts_what_it_waited_for(pair, router):
    agent = pair.agent(router, 20)
    agent.say(call=True)
    agent.give_result(1500)
    before = pair.prefill.computed() + pair.decode.computed()
    eventually(lambda: runs_a_job(router), every_s=0.01)
    response = probe(asking(agent))
    total = response.json()["usage"]["prompt_tokens"]
    assert pair.settled() - before < total + 4 * UNIT
    record = requests.get(f"{router.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert record["waited_tokens"] == waited(response) > 1500
    pair.assert_right(agent, response)


@pytest.mark.only("hybrid")
def test_a_conversation_leaves_a_worker_whose_own_queue_is_long_and_takes_its_state(pair):
    with route_over([pair.prefill, pair.decode]) as router, ThreadPoolExecutor(8) as others:
        agent = pair.agent(router, 1000)
        first = agent.say()
        pair.settled()
        [home] = [server for server in (pair.prefill, pair.decode) if first.worker in server.url]
        for _ in range(8):  # As another router would send them.
            others.submit(home.post, "/v1/completions", {"prompt": words(6000), "max_tokens": 1})
        eventually(lambda: home.metric("num_requests_waiting") >= 5)
        eventually(lambda: any(worker.get("waiting") for worker in router.workers()))
        response = probe(asking(agent, 100))
        assert response.headers["x-cairn-worker"] != first.worker
        assert response.headers["x-cairn-cache"] == "moved"
        assert waited(response) <= 100 + FRAME + UNIT
        pair.settled()
        pair.assert_right(agent, response)
