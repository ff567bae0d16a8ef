"""The operator against a real API server and scheduler. The tests play the kubelet."""

import time

import pytest

from cairn_cli.processes import free_ports
from cairn_operator.jobs import FAILED_EXIT
from cairn_store.connection import Connection
from cairn_store.findings import Findings, publish_findings
from tests.api_server.kubelet import LLAMACPP, end_job, model_deployment, named, placed, report, serve, start
from tests.rigs.kube import CHART, OWNED, names, pod_of, resource, run, set_gpus, soon, writes

CLAIM = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}


@pytest.mark.smoke
def test_gpu_pods_go_to_a_blackwell_node_and_to_no_other(team, operator, add_node):
    add_node("plain", 0)
    add_node("hopper", 8, family="hopper", compute_major="9", compute_minor="0")
    team.apply(model_deployment("m", decode={"replicas": 2, "gpus": 2}))
    message = team.condition("m", "Ready", status="False", reason="NoBlackwellNode")["message"]
    assert "no Blackwell node" in message
    soon(lambda: ("Warning", "NoBlackwellNode", message) in team.events("m"))
    assert [pod["spec"].get("nodeName") for pod in team.pods("m")] == [None, None]

    add_node("b200", 1, family="blackwell", compute_major="10", compute_minor="0")
    assert "needs 2 GPUs" in team.condition("m", "Degraded", reason="NodesTooSmall")["message"]
    set_gpus("b200", 2)
    assert "Insufficient nvidia.com/gpu" in team.condition("m", "Degraded", reason="Unschedulable")["message"]
    add_node("rtx", 4, family="blackwell", compute_major="12", compute_minor="0")
    assert {pod["spec"]["nodeName"] for pod in placed(team, "m", 2)} == {"b200", "rtx"}
    team.condition("m", "Degraded", status="False")

    set_gpus("b200", 8)
    team.apply(model_deployment("sm120", accelerator={"computeCapability": "12.0"}))
    assert placed(team, "sm120", 1)[0]["spec"]["nodeName"] == "rtx"


def test_the_catalog_follows_the_pods(team, operator, installation, add_node):
    add_node("plain", 0)
    team.apply(model_deployment("m", engine=LLAMACPP, decode={"replicas": 3}))
    pods = names(placed(team, "m", 3))
    for number, pod in enumerate(pods):
        start(team, pod, f"10.0.0.{number + 1}")
    team.kubectl("wait", "--for=condition=Ready", "mdep/m")

    def states():
        return {pod_of(worker["name"]): worker["state"] for worker in installation.catalog()["m"]["workers"]}

    assert states() == dict.fromkeys(pods, "serving")
    assert installation.catalog()["m"]["token"] == team.secret("m-cairn-token", "token")
    team.kubectl("delete", "pod", pods[0], "--wait=false")
    report(team, pods[1], phase="Failed")
    soon(lambda: states() == {pods[0]: "draining", pods[2]: "serving"})
    team.condition("m", "Ready", status="True")
    report(team, pods[2], podIP=None, podIPs=None, conditions=[{"type": "Ready", "status": "False"}])
    soon(lambda: states() == {pods[0]: "draining"})
    team.condition("m", "Ready", status="False")


def start_workers(team, role):
    """Those of the spec's revision, once they have a node. Returns that revision."""
    team.condition("m", "Progressing", status="True")
    revision = team.status("m")["revision"]
    for pod in soon(lambda: [one for one in team.pods("m", role=role, revision=revision) if "nodeName" in one["spec"]]):
        start(team, pod["metadata"]["name"], "10.0.0.1")
    return revision


def test_a_first_revision_serves_only_once_a_check_has_passed(team, installation, add_node):
    def states():
        return {worker["state"] for worker in installation.catalog()["m"]["workers"]}

    add_node("plain", 0)
    with installation.operator():
        team.apply(model_deployment("m", engine=LLAMACPP, rollout={"check": {"enabled": True}}))
        assert soon(lambda: team.list("jobs"))[0]["spec"]["suspend"]
        start_workers(team, "decode")
        team.condition("m", "Ready", status="False", reason="Checking")
        end_job(team, 1, "Cannot connect.")
        message = team.condition("m", "Degraded", reason="CheckError")["message"]
        assert all(words in message for words in ("Cannot connect", "trying again"))
        job = end_job(team, FAILED_EXIT, "recall-4k. History is cut.")
        assert "recall-4k" in team.condition("m", "Ready", status="False", reason="CheckFailed")["message"]
    team.kubectl("patch", "mdep", "m", "--subresource=status", "--type=merge", "--patch", '{"status": null}')
    with installation.operator():
        team.condition("m", "Degraded", reason="CheckFailed")
        assert states() == {"candidate"}
        team.kubectl("delete", "job", job)
        assert end_job(team, 0) == job
        team.condition("m", "Ready", status="True")
        assert states() == {"serving"}


def test_a_candidate_that_fails_its_check_gives_back_the_gpus_that_it_took(team, operator, add_node):
    def sizes():
        return {one["metadata"]["name"]: one["spec"]["replicas"] for one in team.list("deployments")}

    def let_pods_stop():
        stopping = soon(lambda: names(pod for pod in team.pods("m") if "deletionTimestamp" in pod["metadata"]))
        team.kubectl("delete", "pods", *stopping, "--force", "--grace-period=0")

    add_node("b200", 2, family="blackwell")
    team.apply(model_deployment("m", prefill={}))
    start_workers(team, "prefill")
    old = start_workers(team, "decode")
    team.settled("m")
    before = sizes()
    team.patch("m", rollout={"check": {"enabled": True}})
    assert (team.settled("m"), team.list("jobs")) == (old, [])

    # The new prefill worker is too large for the one GPU that comes free, so the decode worker gets it.
    team.patch("m", model={"contextLength": 4096}, prefill={"gpus": 2})
    let_pods_stop()
    start_workers(team, "decode")
    team.condition("m", "Progressing", reason="Checking")
    assert sizes()[f"m-prefill-{old}"] == 0
    end_job(team, FAILED_EXIT, "policy. The prompt lacks messages.")
    assert "policy" in team.condition("m", "Degraded", reason="CheckFailed")["message"]
    soon(lambda: {name: size for name, size in sizes().items() if size} == before)
    let_pods_stop()
    soon(lambda: ["nodeName" in pod["spec"] for pod in team.pods("m", revision=old)] == [True, True])
    team.condition("m", "Progressing", reason="HeldBack")
    assert team.status("m")["servingRevisions"] == [old]

    team.patch("m", model={"contextLength": None}, prefill={"gpus": None})
    start_workers(team, "prefill")
    assert (team.settled("m"), sizes(), team.list("jobs")) == (old, before, [])


def test_a_missing_secret_or_claim_is_named_and_holds_the_workers_back(team, operator):
    model = {"source": "pvc://weights/m", "tokenSecretRef": {"name": "hub", "key": "token"}}
    team.apply(model_deployment("m", model=model), resource("Secret", "hub", stringData={"other": "x"}))
    message = team.condition("m", "Degraded", reason="SecretMissing")["message"]
    assert "The Secret hub, with the key token" in message
    assert "PersistentVolumeClaim weights" in message
    team.apply(resource("Secret", "hub", stringData={"token": "x"}))
    team.condition("m", "ModelReady", status="False", reason="ClaimMissing")
    assert not team.list("deployments")
    team.apply(resource("PersistentVolumeClaim", "weights", spec=CLAIM))
    soon(lambda: team.list("deployments"))


def test_within_a_namespace_a_name_stays_with_whoever_has_it(team, installation):
    with installation.operator():
        team.apply(named("older", "old"))
        team.apply(named("holder", "flash", "default"))
        team.condition("holder", "Ready")
        team.apply(named("older", "old", "default", "free"), named("late", "flash"))
        for name in ("older", "late"):
            assert f"ModelDeployment {team.name}/holder" in team.condition(name, "Ready", reason="NameTaken")["message"]
        assert not team.pods("late")
    with installation.operator():
        team.patch("older", checkpoints={"prefillAhead": False})
        team.condition("older", "Ready", reason="NameTaken")
        aliases = {name: one["aliases"] for name, one in installation.catalog().items()}
        assert aliases == {"flash": ["default"], "old": ["free"]}
        team.kubectl("delete", "mdep", "holder")
        soon(lambda: team.pods("late") and installation.catalog()["old"]["aliases"] == ["default", "free"])


@pytest.mark.parametrize(
    ("pod", "reason", "cause"),
    [
        ({"volums": []}, "ObjectRefused", "volums"),
        ({"containers": [{"name": "worker", "lifecycle": "long"}]}, "ObjectRefused", "lifecycle"),
        ({"hostNetwork": True}, "PodsRefused", "violates PodSecurity"),
    ],
)
def test_a_pod_template_that_the_cluster_refuses(team, operator, pod, reason, cause):
    team.apply(model_deployment("m", engine=LLAMACPP, podTemplate={"spec": pod}))
    assert cause in team.condition("m", "Degraded", reason=reason)["message"]


@pytest.mark.parametrize(
    "spec",
    [{"decode": {"nodes": 2}}, {"model": {"source": "hf://a/b", "cache": {"claimName": "weights"}}}],
    ids=["stateful set", "job"],
)
def test_other_pods_that_the_cluster_refuses(team, operator, spec):
    team.apply(resource("PersistentVolumeClaim", "weights", spec=CLAIM))
    team.apply(model_deployment("m", podTemplate={"spec": {"securityContext": {"runAsNonRoot": False}}}, **spec))
    assert "violates PodSecurity" in team.condition("m", "Degraded", reason="PodsRefused")["message"]


async def test_status_says_when_the_routers_find_transfers_too_slow(team, operator, installation, add_node):
    add_node("blackwell", 2, family="blackwell")
    team.apply(model_deployment("m", prefill={}))
    serve(team, 2)
    prefill, _ = workers = installation.catalog()["m"]["workers"]
    assert [worker["kind"] for worker in workers] == ["vllm", "vllm"]
    connection = Connection(installation.redis_url)
    await publish_findings(
        connection, installation.deployment_id("m"), prefill["revision"], Findings(slow_transfers=True)
    )
    await connection.close()
    assert "RDMA" in team.condition("m", "Degraded", reason="SlowTransfers")["message"]
    team.condition("m", "Ready", status="True")
    team.condition("m", "Degraded", status="False")


async def test_a_pair_with_ranks_is_in_the_catalog_and_status_names_what_is_off(team, operator, installation, add_node):
    add_node("blackwell", 3, family="blackwell")
    team.apply(model_deployment("m", engine={"type": "sglang"}, prefill={"gpus": 2, "parallelism": {"data": 2}}))
    serve(team, 2)
    workers = installation.catalog()["m"]["workers"]
    found = sorted((one["role"], one["rank"] or 0, one["kind"], one["paired"]) for one in workers)
    assert found == [("decode", 0, "sglang", True), ("prefill", 0, "sglang", True), ("prefill", 1, "sglang", True)]
    connection = Connection(installation.redis_url)
    await publish_findings(
        connection, installation.deployment_id("m"), workers[0]["revision"], Findings(note="It runs SGLang 9.0.")
    )
    await connection.close()
    assert "It runs SGLang 9.0." in team.condition("m", "Degraded", reason="FeaturesOff")["message"]
    team.patch("m", prefill={"replicas": 0})
    assert "spec.prefill.replicas" in team.condition("m", "Ready", reason="ScaledToZero")["message"]


def sizes(team, kind="deployments"):
    return sorted(one["spec"]["replicas"] for one in team.list(kind))


def test_no_worker_stops_for_a_pod_that_no_node_could_hold(team, operator, add_node):
    add_node("b200", 8, family="blackwell")
    team.apply(model_deployment("m", prefill={}, rollout={"maxUnavailable": 1}))
    serve(team, 2)
    team.patch("m", podTemplate={"spec": {"containers": [{"name": "worker", "resources": {"limits": {"a.io/ib": 1}}}]}})
    assert "Insufficient a.io/ib" in team.condition("m", "Degraded", reason="Unschedulable")["message"]
    time.sleep(20)
    assert sizes(team) == [1, 1, 1, 1]


def test_a_revision_that_waits_does_not_shrink_the_one_that_serves(team, operator, add_node):
    add_node("plain", 0)
    team.apply(model_deployment("m", engine=LLAMACPP, prefill={}, decode={"replicas": 3}))
    serve(team, 4)
    team.patch("m", model={"source": "pvc://typo/m", "revision": None}, prefill=None, decode={"replicas": 1})
    team.condition("m", "Degraded", reason="ClaimMissing")
    assert sizes(team) == [1, 3]
    team.kubectl("scale", "mdep/m", "--replicas=0")
    soon(lambda: not any(sizes(team)))


def test_workers_of_several_pods_are_scaled_and_replaced_whole(team, operator, installation, add_node):
    add_node("b200", 8, family="blackwell")
    team.apply(model_deployment("m", decode={"nodes": 2, "replicas": 2}))
    old = serve(team, 4)
    assert [pod_of(worker["name"]) for worker in installation.catalog()["m"]["workers"]] == old[::2]
    team.patch("m", engine={"args": ["--seed=1"]})
    new = sorted(set(names(placed(team, "m", 6))) - set(old))
    start(team, new[0], "10.0.1.1")
    team.condition("m", "Progressing", reason="RollingOut")
    assert sizes(team, "statefulsets") == [2, 4]
    start(team, new[1], "10.0.1.2")
    soon(lambda: team.get("statefulset", old[0].rpartition("-")[0])["spec"]["replicas"] == 2)


def test_a_pod_that_is_taken_out_of_its_pool_is_withdrawn(team, operator, installation, add_node):
    add_node("plain", 0)
    team.apply(model_deployment("m", engine=LLAMACPP, decode={"replicas": 2}))
    taken, left = serve(team, 2)
    team.kubectl("label", "pod", taken, "serving.cairn.dev/revision-")
    soon(lambda: [pod_of(worker["name"]) for worker in installation.catalog()["m"]["workers"]] == [left])


def test_what_is_changed_or_deleted_by_hand_comes_back(team, operator):
    team.apply(model_deployment("m", engine=LLAMACPP))
    [workload] = names(soon(lambda: team.list("deployments")))
    token = team.secret("m-cairn-token", "token")
    team.kubectl("delete", "secret/m-cairn-token", "networkpolicy/m-cairn")
    team.kubectl("patch", "pdb", "m-cairn-decode", "--patch", '{"spec": {"maxUnavailable": 5}}')
    team.kubectl("scale", "deployment", workload, "--replicas=4")
    soon(lambda: team.get("deployment", workload)["spec"]["replicas"] == 1)
    soon(lambda: team.list("networkpolicies") and team.get("pdb", "m-cairn-decode")["spec"]["maxUnavailable"] == 1)
    assert team.secret("m-cairn-token", "token") == token


def test_a_new_default_image_waits_for_the_next_revision(team, installation):
    def images():
        return [one["spec"]["template"]["spec"]["containers"][0]["image"] for one in team.list("deployments")]

    with installation.operator("--worker-image=worker:1"):
        team.apply(model_deployment("m", engine=LLAMACPP))
        soon(images)
    with installation.operator("--worker-image=worker:2"):
        team.patch("m", prefill={})
        soon(lambda: images() == ["worker:1"] * 2)
        team.patch("m", podTemplate={"metadata": {"annotations": {"restarted": "today"}}})
        soon(lambda: images().count("worker:2") == 2)


def test_no_worker_is_stopped_while_routers_cannot_be_told(team, installation):
    with installation.operator(redis_url=f"redis://127.0.0.1:{free_ports(1)[0]}"):
        team.apply(model_deployment("m", engine=LLAMACPP, decode={"replicas": 2}))
        team.condition("m", "Degraded", status="True")
        team.kubectl("scale", "mdep/m", "--replicas=1")
        assert "Redis does not answer" in team.condition("m", "Degraded")["message"]
        assert team.list("deployments")[0]["spec"]["replicas"] == 2
    with installation.operator():
        soon(lambda: team.list("deployments")[0]["spec"]["replicas"] == 1)


def test_a_hundred_get_their_objects_and_then_nothing_is_written(team, installation):
    def stays_quiet():
        before = writes()
        time.sleep(12)
        return writes() == before

    started_at = time.monotonic()
    with installation.operator():
        team.apply(*(model_deployment(f"m{number}", prefill={}) for number in range(100)))

        def reported():
            return [one.get("status", {}).get("conditions", [{}])[0].get("reason") for one in team.list("mdep")]

        soon(lambda: reported() == ["NoBlackwellNode"] * 100, timeout_s=300)
        print(f"all have their status after {time.monotonic() - started_at:.0f} s")
        kinds = ("deployments", "poddisruptionbudgets", "networkpolicies", "secrets")
        assert [len(team.list(kind)) for kind in kinds] == [200, 200, 100, 100]
        soon(stays_quiet)
    quiet, catalog = writes(), installation.catalog()
    with installation.operator() as restarted:
        assert stays_quiet()
        assert (writes(), restarted.output) == (quiet, "")
        assert installation.catalog() == catalog
    assert not any("finalizers" in one["metadata"] for one in team.list(f"mdep,{OWNED}"))
    team.kubectl("delete", "mdep", "--all", "--wait=false")
    soon(lambda: not team.list(OWNED), timeout_s=300)


def test_an_uninstall_keeps_the_resources_and_the_admin_key(api_server, team, operator):
    key = api_server.secret("cairn-admin-key", "key")
    team.apply(model_deployment("m"))
    run("helm", "uninstall", "cairn", "--namespace=cairn")
    assert names(team.list("mdep")) == ["m"]
    run("helm", "install", "cairn", CHART, "--namespace=cairn")
    assert api_server.secret("cairn-admin-key", "key") == key
