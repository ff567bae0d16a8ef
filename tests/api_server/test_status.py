"""Status, and the catalog, say what is so."""

import json

import pytest

from tests.api_server.kubelet import LLAMACPP, model_deployment, report, serve
from tests.rigs.kube import Refused, names, run, soon


def crash(team, pod, restarts):
    ending = {"terminated": {"exitCode": 1, "message": "No such file."}}
    container = {"name": "worker", "image": "", "imageID": "", "ready": False, "restartCount": restarts}
    unready = [{"type": "Ready", "status": "False"}]
    report(team, pod, phase="Running", conditions=unready, containerStatuses=[container | {"lastState": ending}])


def test_a_crash_shows_from_the_first_and_a_model_with_no_worker_coming_is_marked(
    team, operator, installation, add_node
):
    def expected():
        return installation.catalog()["m"]["expects_workers"]

    add_node("plain", 0)
    team.apply(model_deployment("m", engine=LLAMACPP))
    [old] = serve(team, 1)
    team.patch("m", model={"contextLength": 512})
    [new] = soon(lambda: set(names(pod for pod in team.pods("m") if "nodeName" in pod["spec"])) - {old})
    crash(team, new, 1)
    assert "No such file." in team.condition("m", "Degraded", reason="Crashed")["message"]
    crash(team, new, 2)
    team.condition("m", "Degraded", reason="CrashLoop")
    assert (team.kubectl("get", "mdep", "--no-headers").split()[:3], expected()) == (["m", "True", "CrashLoop"], True)
    crash(team, old, 2)
    soon(lambda: not expected())
    team.patch("m", model={"contextLength": 1024})
    soon(expected)
    team.kubectl("scale", "mdep/m", "--replicas=0")
    soon(lambda: not expected())


def test_a_capacity_that_an_earlier_release_took_still_opens(team, installation):
    rules = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/checkpoints/properties"
    rules += "/capacityPerWorker/x-kubernetes-validations"

    def edit(**change):
        patch = json.dumps([{"path": f"{rules}/1", **change}])
        run("kubectl", "patch", "crd", "modeldeployments.serving.cairn.dev", "--type=json", "--patch", patch)

    def takes(name):
        try:
            return team.apply(model_deployment(name, engine=LLAMACPP, checkpoints={"capacityPerWorker": 4096}))
        except Refused:
            return False

    rule = team.get("crd", "modeldeployments.serving.cairn.dev")
    for step in f"{rules}/1".split("/")[1:]:
        rule = rule[int(step) if step.isdigit() else step]
    edit(op="remove")
    try:
        soon(lambda: takes("m"))
    finally:
        edit(op="add", value=rule)
    soon(lambda: team.kubectl("delete", "mdep", "late", "--ignore-not-found") is not None and not takes("late"))
    with installation.operator():
        team.patch("m", decode={"replicas": 2})
        assert "4096Mi" in team.condition("m", "Degraded", status="True")["message"]
        soon(lambda: [one["spec"]["replicas"] for one in team.list("deployments")] == [2])
        with pytest.raises(Refused, match="too small for one checkpoint"):
            team.patch("m", checkpoints={"capacityPerWorker": 8192})


def test_pools_that_an_earlier_release_took_still_open_and_scale(team, installation):
    crd, spec = "modeldeployments.serving.cairn.dev", "/spec/versions/0/schema/openAPIV3Schema/properties/spec"
    unsupported = {"prefill": {"gpus": 2, "parallelism": {"pipeline": 2}, "args": ["--block-size=32"]}}
    unsupported["engine"] = {"prefixMatchUnit": 32, "args": ["--block-size=16"]}

    def set_rules(rules):
        patch = json.dumps([{"op": "replace", "path": f"{spec}/x-kubernetes-validations", "value": rules}])
        run("kubectl", "patch", "crd", crd, "--type=json", "--patch", patch)

    def takes(name):
        try:
            return team.apply(model_deployment(name, **unsupported))
        except Refused:
            return False

    schema = team.get("crd", crd)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    set_rules([])
    try:
        soon(lambda: takes("m"))
    finally:
        set_rules(schema["properties"]["spec"]["x-kubernetes-validations"])
    soon(lambda: team.kubectl("delete", "mdep", "late", "--ignore-not-found") is not None and not takes("late"))
    with installation.operator():
        team.kubectl("scale", "mdep/m", "--replicas=2")
        assert "pipeline stages" in team.condition("m", "Degraded", status="True")["message"]
        soon(lambda: sorted(one["spec"]["replicas"] for one in team.list("deployments")) == [1, 2])
        with pytest.raises(Refused, match="put those flags in"):
            team.patch("m", prefill={"args": ["--block-size=64"]})
