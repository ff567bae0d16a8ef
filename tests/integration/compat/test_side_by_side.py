"""A router of the last release and one of today, on one Redis, as in the middle of an upgrade.

One release's `cairn up` runs Redis, the workers and a router, and publishes the catalog. The other's router joins it.
"""

import itertools
import sys
from dataclasses import dataclass

import anthropic
import openai
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from cairn_bench.workload import READ_TOOL
from cairn_cli.processes import free_ports
from cairn_engines.wire import bearer
from tests.rigs import last_release
from tests.rigs.agent import FRAME, Agent, sdk, steering, words
from tests.rigs.services import Service, cairn_up, eventually, key_of, manifest, service, team

LIMITS = {"requestsPerMinute": 1, "outputTokensPerMinute": 2, "concurrentRequests": 1}
DIRECTIONS = {"old-to-new": ("old", "new"), "new-to-old": ("new", "old")}
KEY = key_of("agents")


@dataclass
class Routers:
    old: Service
    new: Service
    admin_key: str
    redis: Redis

    def get(self, router, path):
        response = requests.get(router.url + path, headers=bearer(self.admin_key))
        assert response.ok, response.text
        return response

    def record(self, router, request_id):
        return self.get(router, f"/admin/requests/{request_id}").json()


def limited_team(limit, direction):
    return f"{limit.lower()}-{direction}"


@pytest.fixture(scope="module", params=["old workers", pytest.param("new workers", marks=pytest.mark.slow)])
def routers(request):
    documents = [manifest(prefill={"replicas": 1, "minTokens": 500}), *team("agents", KEY)]
    for limit, direction in itertools.product(LIMITS, DIRECTIONS):
        name = limited_team(limit, direction)
        documents += team(name, key_of(name), **{limit: LIMITS[limit]})
    up_is_old = request.param == "old workers"
    documents += team("billed", key_of("billed"), **({} if up_is_old else {"tokensPerMonth": 10**9}))
    with cairn_up(*documents, environment=last_release.environment() if up_is_old else None) as up:
        port, health_port = free_ports(2)
        variables = {
            "CAIRN_REDIS_URL": "redis://:{password}@127.0.0.1:{port}".format_map(up.redis().get_connection_kwargs())
        }
        if up_is_old:
            variables["CAIRN_ADMIN_KEY_FILE"] = str(up.folder / "state/admin-key")
        else:
            variables |= last_release.environment() | {"CAIRN_ADMIN_KEY": up.admin_key}
        flags = ["--host=127.0.0.1", f"--port={port}", f"--health-port={health_port}"]
        with service([sys.executable, "-m", "cairn_router", *flags], health_port, environment=variables) as joined:
            try:
                joined.wait_for("/readyz")
                up.health_url, joined.health_url, joined.url = up.url, joined.url, f"http://127.0.0.1:{port}"
                both = Routers(*((up, joined) if up_is_old else (joined, up)), up.admin_key, up.redis())
                eventually(lambda: [one["ready"] for one in both.get(joined, "/admin/workers").json()] == [True] * 3)
                yield both
                assert "Traceback" not in up.output + joined.output
            finally:
                joined.process.kill()
                joined.process.wait()


@pytest.fixture(params=DIRECTIONS)
def direction(request):
    return request.param


@pytest.fixture
def in_order(routers, direction):
    return [getattr(routers, name) for name in DIRECTIONS[direction]]


def agent_at(router, system=None, key=KEY, **headers):
    return Agent(router.url, system, headers={"x-api-key": key} | headers)


def fields(value, path=""):
    """The path and the value of each leaf."""
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf: one for name, inner in items for leaf, one in fields(inner, f"{path}.{name}").items()}
    return {path: value}


def test_a_conversation_keeps_its_worker_its_cache_and_its_reasoning(routers, in_order):
    agent = agent_at(in_order[0], words(600))
    first = agent.say(call=True)
    assert first.prefill_worker
    for replies, router in enumerate([in_order[1], in_order[0], in_order[1]], 1):
        del agent.messages[-1]["reasoning_content"]
        agent.url = router.url
        step = agent.give_result(call=replies < 3)
        record = routers.record(router, step.id)
        assert (step.worker, step.cause, record["conversation"]) == (first.worker, "hit", first.id)
        assert (record["restored_messages"], step.waited <= 100 + FRAME) == (replies, True)

    # The template strips that reasoning now, and the router that gave the answer computed the new prefix ahead.
    agent.url = in_order[0].url
    eventually(lambda: routers.redis.hget(f"cairn:v1:conversation:{first.id}", "ahead_tokens"))
    step = agent.say()
    assert (step.worker, step.cause, step.waited <= 40 + FRAME) == (first.worker, "hit", True)


def test_a_tool_calls_reasoning_is_restored_after_an_edit_further_back(routers, in_order):
    agent = agent_at(in_order[0])
    agent.say(call=True)
    del agent.messages[-1]["reasoning_content"]
    agent.url, agent.messages[0]["content"] = in_order[1].url, words(300)
    assert routers.record(in_order[1], agent.give_result().id)["restored_messages"] == 1


def test_a_session_keeps_its_worker(in_order):
    sessions = [words(10) for _ in range(4)]
    homes = [agent_at(in_order[0], **{"x-session-id": one}).say(max_tokens=2).worker for one in sessions]
    assert len(set(homes)) == 2
    again = [agent_at(in_order[1], **{"x-session-id": one}).say(max_tokens=2).worker for one in sorted(sessions)]
    assert again == [home for _, home in sorted(zip(sessions, homes, strict=True))]


def test_a_messages_client_sends_one_routers_thinking_to_the_other(routers, in_order):
    function, messages = READ_TOOL["function"], [{"role": "user", "content": words(40)}]
    options = {
        "model": "scripted",
        "max_tokens": 400,
        "tools": [{"name": "read", "input_schema": function["parameters"]}],
    }
    options["thinking"] = {"type": "adaptive"}

    def ask(router):
        client = anthropic.Anthropic(base_url=router.url, api_key=KEY, max_retries=0)
        raw = client.messages.with_raw_response.create(messages=messages, **options, extra_body=steering(call=True))
        return raw.parse(), routers.record(router, raw.headers["x-request-id"])

    reply, before = ask(in_order[0])
    assert [block.type for block in reply.content] == ["thinking", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Done."}
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert_goes_on(before, ask(in_order[1])[1])


def test_a_responses_client_sends_one_routers_items_to_the_other(routers, in_order):
    items = [{"role": "user", "content": words(40)}]
    options = {"model": "scripted", "tools": [{"type": "function", **READ_TOOL["function"]}], "store": False}
    options |= {"include": ["reasoning.encrypted_content"], "extra_body": steering(call=True)}

    def ask(router):
        raw = sdk(router.url, KEY).responses.with_raw_response.create(input=items, **options)
        return raw.parse(), routers.record(router, raw.headers["x-request-id"])

    reply, before = ask(in_order[0])
    assert [item.type for item in reply.output] == ["reasoning", "function_call"]
    items += [*reply.output, {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "Done."}]
    assert_goes_on(before, ask(in_order[1])[1])


def assert_goes_on(before, after):
    assert (after["conversation"], after["cause"]) == (before["conversation"], "hit")
    assert after["prompt_tokens"] > before["prompt_tokens"] + before["completion_tokens"]
    assert after["waited_tokens"] <= FRAME


@pytest.mark.parametrize("limit", LIMITS)
def test_what_a_team_uses_on_one_router_counts_on_the_other(in_order, direction, limit):
    first, second = (sdk(router.url, key_of(limited_team(limit, direction))).chat.completions for router in in_order)
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
    is_held = limit == "concurrentRequests"
    length = {"max_tokens": 16_000, "extra_body": {"ignore_eos": True}} if is_held else {"max_tokens": 20}
    with first.create(**body, **length, stream=True) as stream:
        assert next(stream) if is_held else list(stream)
        with pytest.raises(openai.RateLimitError, match=limit):
            second.create(**body, max_tokens=1)


def test_both_serve_a_billed_team_and_the_new_one_counts_its_own(routers):
    *_, step = (agent_at(router, key=key_of("billed")).say(max_tokens=2) for router in (routers.old, routers.new))
    [row] = routers.get(routers.new, "/admin/usage?team=billed").json()
    assert (row["requests"], row["cached_tokens"] + row["computed_tokens"]) == (1, step.prompt_tokens)
    # The last release's catalog does not name keys.
    assert row["key"] == ("" if "up" in routers.old.process.cmdline() else "key-0")


def test_a_requests_record_reads_the_same_on_both(routers, in_order):
    step = agent_at(in_order[0]).say(max_tokens=2)
    old, new = (fields(routers.record(router, step.id)) for router in (routers.old, routers.new))
    assert old[".id"] == step.id
    assert {name: new.get(name, ...) for name in old} == old
    assert step.id in [record["id"] for record in routers.get(in_order[1], "/admin/requests?team=agents").json()]


@pytest.mark.parametrize(
    "path", ["/v1/models", "/v1/models/scripted", "/admin/workers", "/admin/models", "/admin/teams"]
)
def test_a_route_gives_every_field_that_it_gave(routers, path):
    old, new = (fields(routers.get(router, path).json()) for router in (routers.old, routers.new))
    assert len(old) > 2
    assert old.keys() - new.keys() == set()


def test_the_model_sees_the_same_prompt(routers):
    agent = agent_at(routers.old, key=routers.admin_key)
    agent.say(call=True)
    agent.give_result()
    agent.say(call=True)
    del agent.messages[-1]["reasoning_content"]
    agent.give_result(max_tokens=2)
    agent.messages.pop()
    old, agent.url = agent.rendered(), routers.new.url
    assert (agent.rendered(), old.count("<think>\nLet")) == (old, 1)


def test_every_metric_is_there_with_its_labels(routers):
    def series(router):
        agent_at(router).say(max_tokens=2)
        page = requests.get(f"{router.health_url}/metrics", headers=bearer(routers.admin_key)).text
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return {(one.name, *sorted(one.labels)) for one in samples if one.name.startswith("cairn_")}

    old = series(routers.old)
    assert ("cairn_requests_total", "model", "status", "team") in old
    assert old - series(routers.new) == set()
