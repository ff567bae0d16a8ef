"""What a cluster goes through, with no request failing."""

import json
import time

import requests

from tests.rigs.agent import sdk
from tests.rigs.kube import names, pod_of, soon
from tests.rigs.traffic import endless_stream, steady_traffic


def evict(team, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{team.name}/pods/{pod}/eviction"
    team.kubectl("create", "--raw", path, "--filename=-", given=json.dumps(eviction))


def lives(pods):
    return {(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in pods}


def test_scale_down_eviction_router_restart_and_upgrade(cairn, team):
    team.deploy(prefill={"minTokens": 100}, decode={"replicas": 3})
    team.ready()
    with steady_traffic(cairn.url, cairn.key) as traffic:
        team.kubectl("scale", "mdep/scripted", "--replicas=2")
        team.settled("scripted")

        for role in ("decode", "prefill"):
            evicted = names(team.pods("scripted", role=role))[0]
            evict(team, evicted)
            soon(lambda evicted=evicted: cairn.workers(name=f"{team.name}/{evicted}", state="draining"))
            soon(lambda evicted=evicted: not cairn.workers(name=f"{team.name}/{evicted}"))
            team.settled("scripted")

        cairn.system.kubectl("rollout", "restart", "deployment/cairn-router")
        cairn.rolled_out("router")

        before = lives(team.pods("scripted")), cairn.system.secret("cairn-redis", "password")
        # Both the routers and the operator restart.
        cairn.upgrade("--set=image.pullPolicy=Never")
        for component in ("operator", "router"):
            cairn.rolled_out(component)
        team.patch("scripted", model={"aliases": ["upgraded"]})
        team.settled("scripted")
        assert (lives(team.pods("scripted")), cairn.system.secret("cairn-redis", "password")) == before
    print(f"{len(traffic.served)} requests")


def test_a_stream_outlasts_its_worker_s_and_its_router_s_termination(cairn, team):
    team.deploy(model={"contextLength": 131072}, decode={"replicas": 2})
    team.ready()
    with endless_stream(cairn) as stream:
        worker = pod_of(stream.response.headers["x-cairn-worker"])
        routers = names(cairn.system.list("pods", "app.kubernetes.io/component=router"))
        evict(team, worker)
        cairn.system.kubectl("delete", "pods", *routers, "--wait=false")
        # Well past the few seconds for which both go on accepting.
        until = time.monotonic() + 20
        assert any(time.monotonic() > until for _ in stream)
        assert worker in names(team.pods("scripted"))
    soon(lambda: worker not in names(team.pods("scripted")))
    cairn.rolled_out("router")


def test_a_stream_past_the_drain_timeout_goes_on_at_the_worker_that_replaces_its_own(cairn, team):
    team.deploy(model={"contextLength": 131072}, rollout={"drainTimeout": "2s"})
    team.ready()
    with endless_stream(cairn, max_tokens=20_000) as stream:
        first = stream.response.headers["x-cairn-worker"]
        evict(team, pod_of(first))
        assert [choice for chunk in stream for choice in chunk.choices][-1].finish_reason == "length"
    record = cairn.get(f"/admin/requests/{stream.response.headers['x-request-id']}").json()
    assert (record["continued_from"], record["completion_tokens"]) == ([first], 20_000)


def test_the_leading_operator_and_then_redis_go_while_workers_are_replaced(cairn, team):
    def leader():
        return cairn.system.get("lease", "cairn-operator")["spec"].get("holderIdentity", "").partition("_")[0]

    def replace_the_worker():
        [old] = names(team.pods("scripted"))
        team.kubectl("delete", "pod", old, "--grace-period=1")
        soon(lambda: any(pod_of(worker) != old for worker, _ in traffic.served[-1:]))

    team.deploy()
    team.ready()
    cairn.rolled_out("operator")
    with steady_traffic(cairn.url, cairn.key) as traffic:
        soon(lambda: traffic.served)
        first = soon(leader)
        cairn.system.kubectl("delete", "pod", first, "--force")
        replace_the_worker()
        assert leader() != first
        cairn.system.kubectl("scale", "deployment/cairn-redis", "--replicas=0")
        try:
            cairn.rolled_out("redis")
            replace_the_worker()
        finally:
            cairn.system.kubectl("scale", "deployment/cairn-redis", "--replicas=1")
            cairn.rolled_out("redis")


def test_redis_is_emptied_and_then_lost(cairn, team):
    team.deploy()
    team.ready()
    password = cairn.system.secret("cairn-redis", "password")

    def redis(*command):
        client = ["env", f"REDISCLI_AUTH={password}", "redis-cli"]
        return cairn.system.kubectl("exec", "deployment/cairn-redis", "--", *client, *command).strip()

    def refuses_until_the_catalog_is_back():
        assert requests.post(f"{cairn.url}/v1/chat/completions", json={"model": "scripted"}).status_code == 401
        return redis("exists", "cairn:v1:catalog") == "1"

    with steady_traffic(cairn.url, cairn.key):
        for _ in range(3):
            assert redis("flushall") == "OK"
            emptied_at = time.monotonic()
            soon(refuses_until_the_catalog_is_back, timeout_s=30)
            print(f"back within {time.monotonic() - emptied_at:.1f} s")
        cairn.system.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=redis")
        cairn.rolled_out("redis")
        soon(refuses_until_the_catalog_is_back, timeout_s=30)


def test_with_a_claim_redis_keeps_usage_and_replies_across_a_restart(cairn, team):
    team.deploy()
    team.ready()
    team.volume("cairn-redis", "4Gi")
    try:
        cairn.upgrade("--set=redis.persistence.enabled=true,redis.persistence.storageClassName=cairn-redis")
        responses = sdk(cairn.url, cairn.key).responses

        def stored():
            first = responses.create(model="scripted", input="Hello", max_output_tokens=2)
            return continues(first) and first

        def requests_counted():
            """Each router finds Redis again by itself."""
            return (usage := cairn.get("/admin/usage")).ok and sum(row["requests"] for row in usage.json())

        def continues(first):
            body = {"model": "scripted", "input": "Go on", "previous_response_id": first.id, "max_output_tokens": 2}
            return requests.post(f"{cairn.url}/v1/responses", json=body, headers={"x-api-key": cairn.key}).ok

        first, before = soon(stored), soon(requests_counted)
        cairn.system.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=redis")
        cairn.rolled_out("redis")
        assert soon(requests_counted) >= before
        soon(lambda: continues(first))
    finally:
        cairn.upgrade("--set=redis.persistence.enabled=false")
        cairn.system.kubectl("delete", "pvc", "cairn-redis", "--ignore-not-found")
        cairn.upgrade("--reset-values")
