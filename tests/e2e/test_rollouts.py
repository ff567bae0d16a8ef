"""Replacing workers, on real pods and under traffic."""

from collections import Counter

import openai
import pytest

from tests.rigs.agent import Agent, words
from tests.rigs.kube import names, pod_of, soon
from tests.rigs.traffic import steady_traffic

NEVER_READY = {"spec": {"readinessGates": [{"conditionType": "example.com/never"}]}}


def revision_of(name):
    """Of a pod or a worker."""
    return name.split("-")[-3]


def hand_overs(traffic):
    """The revisions of the decode and the prefill worker."""
    return {(revision_of(decode), revision_of(prefill)) for decode, prefill in traffic.served if prefill}


def wait_for_a_hand_over(traffic, revision):
    soon(lambda: (revision, revision) in hand_overs(traffic))


def test_a_rollout_and_its_revert(cairn, team):
    team.deploy(prefill={"minTokens": 100}, decode={"replicas": 2})
    team.ready()
    first = team.settled("scripted")
    with steady_traffic(cairn.url, cairn.key) as traffic:
        wait_for_a_hand_over(traffic, first)
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        second = team.settled("scripted")
        wait_for_a_hand_over(traffic, second)
        assert names(team.list("deployments")) == [f"scripted-{role}-{second}" for role in ("decode", "prefill")]

        team.patch("scripted", engine={"args": None})
        soon(lambda: cairn.workers(revision=second, role="decode", state="draining"))
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        assert team.settled("scripted") == second
    assert {revision_of(decode) for decode, _ in traffic.served} == {first, second}
    assert hand_overs(traffic) == {(first, first), (second, second)}
    print(f"{len(traffic.served)} requests")


def test_a_candidate_gets_only_the_requests_that_name_it_and_a_revert_ends_it(cairn, team):
    team.deploy(prefill={})
    team.ready()
    first, pods = team.settled("scripted"), names(team.pods("scripted"))
    with steady_traffic(cairn.url, cairn.key) as traffic:
        team.patch("scripted", prefill={"podTemplate": NEVER_READY})
        [candidate] = soon(lambda: cairn.workers(state="candidate", role="decode", ready=True))

        def worker_for(revision):
            return cairn.ask(extra_headers={"x-cairn-revision": revision}).headers["x-cairn-worker"]

        team.condition("scripted", "ModelReady", status="True")
        assert worker_for(candidate["revision"]) == candidate["name"]
        assert revision_of(worker_for(first)) == first
        with pytest.raises(openai.NotFoundError, match=first):
            worker_for("nothing")

        team.patch("scripted", prefill={"podTemplate": None})
        assert team.settled("scripted") == first
    assert names(team.pods("scripted")) == pods
    assert {pod_of(decode) for decode, _ in traffic.served} <= set(pods)


def test_a_canary_gets_its_share_of_new_conversations_until_it_is_reverted_or_promoted(cairn, team):
    def converse():
        agent = Agent(cairn.url, words(5), {"authorization": f"Bearer {cairn.key}"})
        [revision] = {revision_of(agent.say(5).worker) for _ in range(2)}
        return revision

    def start_canary():
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        team.condition("scripted", "Progressing", reason="Canary")
        soon(lambda: len(cairn.workers()) == len(cairn.workers(ready=True, state="serving")) == 3)
        return team.status("scripted")["revision"]

    team.deploy(decode={"replicas": 3}, rollout={"canary": {"percent": 25}})
    team.ready()
    first = team.settled("scripted")
    second = start_canary()
    served = Counter(converse() for _ in range(80))
    assert (6 <= served[second] <= 36, len(cairn.workers(revision=second))) == (True, 1)

    def compared():
        sides = [team.status("scripted")["canary"][side] for side in ("stable", "canary")]
        return {one["revision"]: (one["requests"], one["errors"], "meanFirstTokenMs" in one) for one in sides}

    soon(lambda: compared() == {revision: (2 * count, 0, True) for revision, count in served.items()})
    with steady_traffic(cairn.url, cairn.key):
        team.patch("scripted", engine={"args": None})
        assert team.settled("scripted") == first
        start_canary()
        team.patch("scripted", rollout={"canary": None})
        assert team.settled("scripted") == second
    assert "canary" not in team.status("scripted")


def test_an_operator_that_is_killed_in_the_middle_finishes_the_rollout(cairn, team):
    team.deploy(decode={"replicas": 3})
    team.ready()
    first = team.settled("scripted")
    with steady_traffic(cairn.url, cairn.key):
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        soon(lambda: cairn.workers(revision=first, state="draining"))
        cairn.system.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=operator", "--force")
        assert team.get("deployment", f"scripted-decode-{first}")["spec"]["replicas"] > 0
        second = team.settled("scripted")
    assert [revision_of(name) for name in names(team.pods("scripted"))] == [second] * 3


def test_with_no_spare_gpus_prefill_gives_way_and_no_request_fails(cairn, team, gpus):
    gpus(2)
    team.deploy(prefill={"gpus": 1, "minTokens": 100}, decode={"gpus": 1})
    team.ready()
    first = team.settled("scripted")
    with steady_traffic(cairn.url, cairn.key) as traffic:
        wait_for_a_hand_over(traffic, first)
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        stopping = soon(lambda: cairn.workers(revision=first, state="draining"))
        assert [worker["role"] for worker in stopping] == ["prefill"]
        second = team.settled("scripted", timeout_s=300)
        wait_for_a_hand_over(traffic, second)
    assert {(worker["role"], worker["revision"]) for worker in cairn.workers()} == {
        ("prefill", second),
        ("decode", second),
    }
    assert hand_overs(traffic) == {(first, first), (second, second)}


def test_with_no_room_at_all_a_rollout_waits_for_max_unavailable(cairn, team, gpus):
    gpus(2)
    team.deploy(decode={"gpus": 1, "replicas": 2})
    team.ready()
    with steady_traffic(cairn.url, cairn.key):
        team.patch("scripted", engine={"args": ["--parallel", "3"]})
        assert "maxUnavailable" in team.condition("scripted", "Degraded", reason="RolloutBlocked")["message"]
        soon(lambda: len(cairn.workers(state="serving", ready=True)) == 2)
        team.patch("scripted", rollout={"maxUnavailable": 1})
        second = team.settled("scripted", timeout_s=300)
    assert [worker["revision"] for worker in cairn.workers()] == [second] * 2
