import time
from collections import Counter

from tests.rigs.agent import Agent, words
from tests.rigs.kube import names, pod_of, soon
from tests.rigs.script import REASONING_TOKENS
from tests.rigs.traffic import endless_stream


def test_a_model_at_zero_answers_grows_under_load_and_returns_to_zero(cairn, team):
    bounds = {"minReplicas": 0, "maxReplicas": 2, "idleTimeout": "15s"}
    team.deploy(
        model={"contextLength": 65536}, engine={"args": ["--parallel=1"]}, prefill={}, decode={"autoscaling": bounds}
    )

    def is_at_zero():
        return team.condition("scripted", "Ready")["reason"] == "ScaledToZero" and not team.pods("scripted")

    soon(is_at_zero)
    assert [model["id"] for model in cairn.get("/v1/models").json()["data"]] == ["scripted"]
    assert cairn.ask().parse().choices[0].finish_reason == "stop"
    assert len(team.pods("scripted", role="prefill")) == 1
    with endless_stream(cairn):
        soon(lambda: len(cairn.workers(role="decode", ready=True)) == 2)
    soon(is_at_zero)


def test_the_worker_with_the_least_to_move_goes_first(cairn, team):
    team.deploy(decode={"replicas": 3, "autoscaling": {"maxReplicas": 3}})
    team.ready()
    headers = {"authorization": f"Bearer {cairn.key}"}
    tokens = Counter()

    def every_worker_has_a_conversation():
        step = Agent(cairn.url, words(3000 // (1 + len(tokens))), headers).say(call=True)
        tokens[pod_of(step.worker)] += step.prompt_tokens + REASONING_TOKENS
        return len(tokens) == 3

    soon(every_worker_has_a_conversation)
    time.sleep(4)  # For the routers to tell the operator.
    team.patch("scripted", decode={"autoscaling": {"maxReplicas": 2}})
    soon(lambda: set(names(team.pods("scripted"))) == {pod for pod, _ in tokens.most_common(2)})
