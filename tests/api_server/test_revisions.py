"""What makes a revision: adapters do not, a rollback restores an old one, and a canary stays one."""

from tests.api_server.kubelet import LLAMACPP, end_job, serve, start
from tests.rigs.kube import COMMIT, model_deployment, names, resource, served_names, soon

CLAIM = resource(
    "PersistentVolumeClaim",
    "weights",
    spec={"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
)


def test_adding_an_adapter_downloads_it_and_restarts_no_worker(team, installation, operator):
    def published():
        return {one["name"]: one["path"] for one in installation.catalog()["m"]["adapters"]}

    model = {"source": "s3://models/base", "cache": {"claimName": "weights"}, "adapters": []}
    team.apply(CLAIM, model_deployment("m", model=model))
    end_job(team, 0, COMMIT)
    [workload] = soon(lambda: team.list("deployments"))

    team.patch("m", model={"adapters": [{"name": "sql", "source": "hf://org/sql"}]})
    soon(lambda: published() == {"sql": ""})
    end_job(team, 1, "It has no adapter_config.json")
    soon(lambda: "The adapter sql: It has no adapter_config.json" in team.condition("m", "Degraded")["message"])
    end_job(team, 0, COMMIT)
    path = soon(lambda: published()["sql"])
    assert any(f"--folder={path}" in str(job["spec"]) for job in team.list("jobs"))
    assert (served_names()["sql"]["spec"]["namespace"], installation.catalog()["m"]["aliases"]) == (team.name, [])

    newer = [{"name": "sql", "source": "s3://models/sql"}]
    team.patch("m", model={"adapters": newer})
    team.condition("m", "Degraded")
    assert published() == {"sql": path}

    team.patch("m", model={"adapters": [{"name": "docs", "source": "pvc://other/docs"}]})
    soon(lambda: "must be on the model's own claim" in team.condition("m", "Degraded")["message"])
    assert published() == {"docs": ""}
    assert [(one["metadata"]["uid"], one["metadata"]["generation"]) for one in team.list("deployments")] == [
        (workload["metadata"]["uid"], 1)
    ]


def test_a_rollback_restores_the_image_and_the_commit(team, installation, add_node):
    def running():
        pods = (one["spec"]["template"]["spec"]["containers"][0] for one in team.list("deployments"))
        return [(pod["image"], COMMIT in " ".join(pod["command"])) for pod in pods]

    add_node("plain", 0)
    with installation.operator("--worker-image=example.com/cairn-ENGINE:1"):
        team.apply(model_deployment("m", engine=LLAMACPP))
        end_job(team, 0, COMMIT)
        soon(lambda: not team.list("pods", "job-name"))
        serve(team, 1)
        soon(lambda: team.status("m").get("history"))
        first = names(team.list("deployments"))
    with installation.operator("--worker-image=example.com/cairn-ENGINE:2"):
        team.patch("m", model={"revision": "d" * 40})
        team.condition("m", "Progressing", reason="RollingOut")
        team.kubectl("delete", "deployments", *first)
        soon(lambda: running() == [("example.com/cairn-llamacpp:2", False)])
        team.patch("m", model={"revision": None})
        soon(lambda: ("example.com/cairn-llamacpp:1", True) in running())


def test_a_canary_is_promoted_neither_by_scaling_to_zero_nor_while_its_fix_waits(team, operator, add_node):
    def sizes():
        found = {one["metadata"]["name"][-10:]: one["spec"]["replicas"] for one in team.list("deployments")}
        return found.get(stable), found.get(canary, 0)

    add_node("plain", 0)
    spec = {"model": {"source": "file:///m.gguf"}, "decode": {"replicas": 4}, "rollout": {"canary": {"percent": 25}}}
    team.apply(model_deployment("m", engine=LLAMACPP, **spec))
    serve(team, 4)
    stable = team.settled("m")
    team.patch("m", engine={"args": ["--parallel", "3"]})
    team.condition("m", "Progressing")
    canary = team.status("m")["revision"]
    [pod] = soon(lambda: names(team.pods("m", revision=canary)))
    start(team, pod, "10.0.0.9")
    soon(lambda: sizes() == (3, 1))

    team.patch("m", decode={"replicas": 0})
    soon(lambda: sizes() == (0, 0))
    team.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    team.condition("m", "Ready", reason="ScaledToZero")
    team.patch("m", decode={"replicas": 4})
    soon(lambda: sizes() == (3, 1))

    team.patch("m", model={"tokenSecretRef": {"name": "missing", "key": "token"}}, rollout={"canary": None})
    team.condition("m", "Progressing", reason="Waiting")
    soon(lambda: sizes()[0] == 4)
    assert (sizes()[1] <= 1, team.status("m")["stableRevision"]) == (True, stable)
