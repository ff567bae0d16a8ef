"""Each cause of a miss, on real workers: its header, its record, and `cairn explain`."""

import copy
import re

import openai
import pytest
import requests
from click.testing import CliRunner

from cairn_bench.workload import READ_TOOL
from cairn_cli.explain import describe_request
from cairn_cli.main import cairn
from cairn_cli.processes import free_ports
from cairn_store.requests import Phases, RequestRecord
from tests.rigs.agent import FRAME, Agent, Engines, sdk, words
from tests.rigs.facade import facade
from tests.rigs.services import cairn_route, cairn_up, eventually, manifest

WRITE_TOOL = READ_TOOL | {"function": READ_TOOL["function"] | {"name": "write"}}
ONE_SLOT = {"type": "llamacpp", "args": ["--parallel=1"]}


def explain(url, request_id):
    return CliRunner().invoke(cairn, ["explain", request_id, "--url", url], catch_exceptions=False)


def record_of(endpoint, request_id):
    return requests.get(f"{endpoint.url}/admin/requests/{request_id}").json()


def assert_explained(endpoint, step, cause, words_said, changed=None):
    record, text = record_of(endpoint, step.id), explain(endpoint.url, step.id).stdout
    assert (step.cause, record["cause"], record["status"]) == (cause, cause, 200)
    assert (record["changed_message"] or {}).get("index") == changed
    assert (record["worker"], record["waited_tokens"]) == (step.worker, step.waited)
    assert f"waited for {step.waited:,} of its {step.prompt_tokens:,}" in text
    assert words_said in text
    assert len(re.findall(r"\.(?: |\n)", text)) in (2, 3), text
    return record


def in_a_loop(endpoint, steps=1, **options):
    agent = Agent(endpoint.url, **options)
    first = agent.say(call=True)
    for _ in range(steps):
        agent.give_result(call=True)
    return agent, first


def test_a_first_turn_a_hit_and_their_phases(endpoint):
    agent, first = in_a_loop(endpoint, 0)
    assert_explained(endpoint, first, "first-turn", "first turn")
    del agent.messages[-1]["reasoning_content"]
    record = assert_explained(endpoint, agent.give_result(), "hit", "cache hit")
    assert (record["conversation"], record["restored_messages"]) == (first.id, 1)
    seconds = record["seconds"]
    phases = [seconds[phase] or 0 for phase in ("routing", "queue", "transfer", "prefill", "decode")]
    assert sum(phases) == pytest.approx(seconds["total"], abs=0.002)
    assert min(seconds["routing"], seconds["prefill"], seconds["decode"]) > 0


def test_a_handed_over_stream_has_its_cause_and_its_transfer(up_with_prefill):
    agent = Agent(up_with_prefill.url, words(1200))
    agent.messages.append({"role": "user", "content": "Hi"})
    with sdk(agent.url).chat.completions.create(**agent.request(stream=True)) as stream:
        assert list(stream)
    record = record_of(up_with_prefill, stream.response.headers["x-request-id"])
    assert (stream.response.headers["x-cairn-cache"], record["prefill_worker"]) == ("first-turn", "scripted-prefill-0")
    assert record["seconds"]["transfer"] > 0


def test_unknown(endpoint):
    agent, _ = in_a_loop(endpoint, 0)
    agent.messages[1:] = [{"role": "user", "content": words(9)}, {"role": "assistant", "content": "From elsewhere."}]
    assert_explained(endpoint, agent.say(), "unknown", "session header")


def test_settings_changed(endpoint):
    agent, _ = in_a_loop(endpoint)
    assert_explained(endpoint, agent.give_result(reasoning_effort="low"), "settings-changed", "reasoning_effort")


def test_tools_changed_but_not_by_their_order(endpoint):
    agent = Agent(endpoint.url)
    agent.say(call=True, tools=[WRITE_TOOL, READ_TOOL])
    for _ in range(2):
        step = agent.give_result(call=True, tools=[READ_TOOL, WRITE_TOOL])
        assert (step.cause, step.waited <= 100 + FRAME) == ("hit", True)
    assert_explained(endpoint, agent.give_result(tools=[READ_TOOL]), "tools-changed", "tools changed")


def test_system_changed_but_not_by_the_billing_line(endpoint):
    system = words(300)
    agent, first = in_a_loop(endpoint, system=f"x-anthropic-billing-header: cch=1;\n{system}")
    agent.messages[0]["content"] = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: cch=2;", system)]
    step = agent.give_result(call=True)
    assert (step.cause, step.waited <= 100 + FRAME) == ("hit", True)

    agent.messages[0]["content"] = f"{system} Today is Saturday."
    step = agent.give_result(call=True)
    assert_explained(endpoint, step, "system-changed", "such as a date", changed=0)
    assert step.worker == first.worker
    assert agent.give_result(call=True).cause == "hit"
    assert "Saturday" in agent.rendered(messages=agent.messages[:-1])


def test_history_edited_by_pruning(up):
    agent, first = in_a_loop(up, 0)
    steps = [agent.give_result(400, call=True) for _ in range(3)]
    agent.messages[5]["content"] = "[pruned]"
    step = agent.give_result(call=True)
    record = assert_explained(up, step, "history-edited", "messages[5] (tool)", changed=5)
    assert (record["conversation"], step.worker) == (first.id, first.worker)
    assert step.prompt_tokens - step.waited > steps[0].prompt_tokens
    assert agent.give_result().cause == "hit"


@pytest.mark.parametrize("turns", [1, 4])
@pytest.mark.slow
def test_history_edited_by_a_reminder_that_moves(up, turns):
    agent, steps = Agent(up.url), []
    for _ in range(turns + 1):
        for message in agent.messages:
            message["content"] = message["content"].removeprefix("Remember! ")
        agent.messages.append({"role": "user", "content": f"Remember! {words(40)}"})
        steps.append(agent.ask())
        Engines(up).settled()
    record = assert_explained(up, steps[-1], "history-edited", "(user)", changed=2 * turns - 1)
    assert (record["conversation"], {step.worker for step in steps}) == (steps[0].id, {steps[0].worker})
    assert steps[-1].waited <= 2 * (40 + FRAME) + 80 + FRAME


def test_history_edited_by_the_clients_own_reasoning(endpoint):
    agent, _ = in_a_loop(endpoint)
    agent.messages[2]["reasoning_content"] = "Another plan."
    assert_explained(endpoint, agent.give_result(), "history-edited", "messages[2] (assistant)", changed=2)


@pytest.mark.slow
def test_moved_and_then_worker_lost():
    """After a few quick steps, the router expects the endless reply to end at any moment."""
    with cairn_up(manifest(model={"contextLength": 65536}, engine=ONE_SLOT)) as up:
        session = {"x-session-id": "s"}
        agent, first = in_a_loop(up, 5, system=words(1000), headers=session)
        hog = Agent(up.url)
        hog.messages.append({"role": "user", "content": words(40)})
        body = hog.request(stream=True, extra_body={"ignore_eos": True}, extra_headers=session)
        with sdk(up.url).chat.completions.create(**body) as stream:
            moved = agent.give_result(call=True)
        assert_explained(up, moved, "moved", f"moved from {first.worker}")
        assert moved.waited <= 100 + FRAME, "it takes its checkpoint along"
        left = stream.response.headers["x-request-id"]
        assert eventually(lambda: record_of(up, left).get("status")) == 499
        assert "was left by its client" in explain(up.url, left).stdout

        up.child(moved.worker).kill()
        assert_explained(up, agent.give_result(), "worker-lost", f"{moved.worker}, was lost")


@pytest.mark.slow
def test_evicted():
    with cairn_up(manifest(decode={"replicas": 1}, engine=ONE_SLOT, checkpoints={"capacityPerWorker": "250Ki"})) as up:
        agent, _ = in_a_loop(up, 0)
        for _ in range(2):
            in_a_loop(up)
        assert_explained(up, agent.give_result(), "evicted", "capacityPerWorker")


def test_a_stream_s_header_is_a_prediction_and_its_record_is_corrected(stock):
    with facade(stock[0]) as server, cairn_route([server.url]) as route:
        agent, _ = in_a_loop(route, 0)
        agent.messages.append(
            {"role": "tool", "tool_call_id": agent.messages[-1]["tool_calls"][0]["id"], "content": "."}
        )
        body = agent.request(stream=True, extra_body={"cache_prompt": False})
        with sdk(route.url).chat.completions.create(**body) as stream:
            assert list(stream)
        headers = stream.response.headers
        assert (headers["x-cairn-cache"], record_of(route, headers["x-request-id"])["cause"]) == ("hit", "evicted")
        assert requests.post(f"{route.url}/admin/render", json=agent.request()).status_code == 501


def test_reasoning_stripped():
    spec = {"checkpoints": {"prefillAhead": False}, "reasoning": {"restore": False}, "decode": {"replicas": 1}}
    with cairn_up(manifest(**spec)) as up:
        agent, _ = in_a_loop(up)
        agent.give_result()
        assert_explained(up, agent.say(call=True), "reasoning-stripped", "Turn checkpoints.prefillAhead on", changed=2)
        del agent.messages[-1]["reasoning_content"]
        assert_explained(up, agent.give_result(), "reasoning-stripped", "Turn reasoning.restore on", changed=8)


@pytest.mark.slow
def test_reasoning_stripped_before_prefill_ahead_has_finished_or_without_it(up):
    agent, _ = in_a_loop(up, 0)
    agent.give_result(8000)
    assert_explained(up, agent.say(), "reasoning-stripped", "before prefill ahead had finished", changed=2)
    system = words(20)
    for chat in [Agent(up.url, system) for _ in range(9)]:
        chat.say(tools=[])
    assert_explained(up, chat.say(tools=[]), "reasoning-stripped", "first turns get a second", changed=2)


def test_reasoning_stripped_on_an_engine_that_cannot_prefill_ahead(stock):
    with facade(stock[0]) as server, cairn_route([server.url]) as route:
        agent, _ = in_a_loop(route, 0)
        agent.give_result()
        record = assert_explained(route, agent.say(), "reasoning-stripped", "cannot prefill ahead", changed=2)
        assert record["detail"] == "ahead-unsupported"


@pytest.mark.slow
def test_side_requests_neither_move_a_conversation_nor_push_out_its_checkpoint():
    with cairn_up(manifest(engine=ONE_SLOT, checkpoints={"capacityPerWorker": "450Ki"})) as up:
        session = {"x-session-id": "s"}
        agent, first = in_a_loop(up, headers=session)
        Agent(up.url, "Write a title.", session).say(tools=[])
        summary = copy.deepcopy(agent)
        summary.messages[0]["content"] = words(300)
        summary.give_result(2000, tools=[WRITE_TOOL])
        sub_agent, _ = in_a_loop(up, 3, headers=session)
        sub_agent.give_result()
        Engines(up).settled()

        step = agent.give_result()
        assert (step.cause, step.worker, step.waited <= 100 + FRAME) == ("hit", first.worker, True)
        assert record_of(up, step.id)["conversation"] == first.id


def test_a_side_question_on_the_main_line_leaves_it_a_hit(up):
    agent = Agent(up.url)
    agent.say()
    Engines(up).settled()
    copy.deepcopy(agent).say()
    step = agent.say()
    assert (step.cause, step.waited <= 40 + FRAME) == ("hit", True)


def test_a_refused_request_has_a_record(up):
    with pytest.raises(openai.BadRequestError) as refusal:
        Agent(up.url).say(17_000)
    text = explain(up.url, refusal.value.request_id).stdout
    assert ("failed with status 400" in text, "refused it" in text, "first turn" in text) == (True, True, False)


@pytest.mark.parametrize(
    ("status", "first_token", "said"), [(503, None, "got no token from w"), (503, 1, "edited"), (499, None, "edited")]
)
def test_the_cache_is_not_blamed_for_a_failure_before_the_first_token(status, first_token, said):
    seconds = Phases(first_token=first_token, total=2)
    text = describe_request(
        RequestRecord("req", 0, "t", "m", status, worker="w", cause="history-edited", seconds=seconds)
    )
    assert [one for one in ("got no token from w", "edited") if one in text] == [said]


def test_a_move_is_not_blamed_for_a_wait_for_new_tokens():
    tokens = {"prompt_tokens": 9000, "waited_tokens": 5040, "floor_tokens": 5000}
    seconds = Phases(first_token=8, prefill=7.8, transfer=0.1, total=9)
    text = describe_request(RequestRecord("req", 0, "t", "m", 200, cause="moved", seconds=seconds, **tokens))
    assert "its own new tokens" in text.partition("The smaller part was a cache miss (moved).")[0]
    assert "add decode workers" not in text


def test_explain_names_what_keeps_it_from_the_record(up):
    nobody = f"http://127.0.0.1:{free_ports(1)[0]}"
    for url, request_id, cause in [(up.url, "req_?#x", "no record of 'req_?#x'"), (nobody, "req_1", "Cannot read")]:
        result = explain(url, request_id)
        assert (result.exit_code, cause in result.stderr) == (1, True)
