"""A worker of two pods. A small Ray program stands in for vLLM, whose Ray backend needs GPUs."""

from tests.rigs.kube import COMMIT, SMALL, model_deployment, names, pod_of, soon


def test_two_pods_are_one_worker_and_restart_as_one(cairn, team, gpus):
    gpus(2)
    engine = {"image": "localhost/cairn-ray-stand-in:test"}
    model = {"source": "hf://org/repo", "revision": COMMIT}
    team.apply(model_deployment("wide", model=model, engine=engine, decode={"nodes": 2, "gpus": 1}, **SMALL))
    team.ready("wide")
    head, member = names(team.pods("wide"))
    assert [pod_of(worker["name"]) for worker in cairn.workers()] == [head]
    assert cairn.ask("wide").parse().choices[0].message.content == f"{head} {member}"

    team.kubectl("delete", "pod", member, "--wait=false")
    soon(lambda: cairn.workers(state="draining"))
    soon(lambda: team.get("pod", head)["status"]["containerStatuses"][0]["restartCount"])
    team.condition("wide", "Ready", status="False")
    team.ready("wide")
    soon(lambda: cairn.workers(ready=True))
    assert cairn.ask("wide").parse().choices[0].message.content == f"{head} {member}"
