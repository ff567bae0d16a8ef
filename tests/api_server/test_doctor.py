"""`cairn doctor --cluster`, on real Node, claim and pod objects."""

import json

import pytest

from cairn_cli.doctor.cluster import Cluster
from cairn_cli.doctor.report import CannotTell
from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.installation import Installation
from cairn_operator.worker_pod import worker_pod
from tests.api_server.kubelet import start
from tests.rigs.doctor import doctor
from tests.rigs.kube import model_deployment, resource, run, soon
from tests.rigs.scripted_model import SMOLLM2

DRIVER = "nvidia.com/cuda.driver-version.full"
CACHED = {"source": f"hf://{SMOLLM2}", "cache": {"claimName": "weights"}}


def claim(size, mode="ReadWriteMany", **spec):
    spec |= {"accessModes": [mode], "resources": {"requests": {"storage": size}}}
    return resource("PersistentVolumeClaim", "weights", spec=spec)


def limited(**limits):
    return {"spec": {"containers": [{"name": "worker", "resources": {"limits": limits}}]}}


@pytest.fixture
def look(team, tmp_path):
    return lambda *documents: doctor(tmp_path, "--cluster", "-n", team.name, documents=documents)


@pytest.fixture
def storage_class(team):
    team.apply(resource("StorageClass", "shared", apiVersion="storage.k8s.io/v1", provisioner="example.com/files"))
    yield "shared"
    run("kubectl", "delete", "storageclass", "shared")


def test_a_cluster_that_can_run_a_file_passes_and_is_left_as_it_was(team, add_node, look, storage_class):
    add_node("private-name", 8, family="blackwell", memory="97887", product="RTX-PRO-6000")
    run("kubectl", "label", "node", "private-name", f"{DRIVER}=580.95.05")
    rdma = json.dumps({"status": {part: {"rdma/ib": "2"} for part in ("capacity", "allocatable")}})
    run("kubectl", "patch", "node", "private-name", "--subresource=status", "--type=merge", "--patch", rdma)
    secret = resource("Secret", "other", stringData={"key": "a-secret-s-value"})
    pools = {"prefill": {"gpus": 4}, "decode": {"gpus": 4}, "podTemplate": limited(**{"rdma/ib": 1})}
    ran = look(secret, claim("1Gi", storageClassName=storage_class), model_deployment("m", model=CACHED, **pools))
    assert (ran.status, ran.said("failed"), ran.said("warning"), ran.said("unknown")) == (0, {}, {}, {})
    topics = {"labels", "cards", "RDMA", "driver", "shared memory", "weights", "context", "room", "claim weights"}
    assert topics <= set(ran.said("passed"))
    assert "gpu.product=RTX-PRO-6000" in ran.said("note")["nodes"]
    assert [text for text in ("private-name", "a-secret-s-value") if text in ran.report] == []
    assert team.list("persistentvolumeclaims,secrets") == []


def test_each_thing_that_a_cluster_lacks_is_named(team, add_node, look):
    add_node("old", 4, family="blackwell", memory="256")
    run("kubectl", "label", "node", "old", f"{DRIVER}=570.86.15")
    team.apply(claim("100Mi"))
    pools = {"prefill": {"podTemplate": limited(memory="8Gi")}, "decode": {"replicas": 4}}
    ran = look(
        model_deployment("m", model=CACHED, **pools),
        model_deployment("hopper", model={"source": "pvc://gone/m"}, accelerator={"family": "hopper"}),
        model_deployment(
            "wide", model={"source": "file:///m"}, decode={"gpus": 8}, podTemplate=limited(**{"rdma/ib": 1})
        ),
    )
    failed, warned = ran.said("failed"), ran.said("warning")
    assert ran.status == 1
    assert "570.86.15 is too old" in failed["driver"]
    assert "They take 257 MiB of 230 MiB" in failed["weights"]
    assert "They have nvidia.com/gpu.family: blackwell" in failed["labels"]
    assert failed["cards"] == "A pod needs 8 nvidia.com/gpu, and a node has up to 4 nvidia.com/gpu."
    assert "needs 1 rdma/ib" in failed["RDMA"]
    assert all(f"1 of {pool} decode" in failed["room"] for pool in ("m", "hopper", "wide"))
    assert "The weights take 257 MiB" in failed["claim weights"]
    assert "neither the namespace nor the file" in failed["claim gone"]
    assert "asks for no RDMA device" in warned["RDMA"]
    assert "memory limit of 8.0 GiB" in warned["shared memory"]


def test_a_cordoned_node_and_claims_that_would_not_bind_are_named(add_node, look):
    add_node("gpu", 1, family="blackwell")
    run("kubectl", "cordon", "gpu")
    deployment = model_deployment("m", model={"source": "pvc://weights/m"})
    ran = look(claim("1Gi"), deployment)
    assert "node.kubernetes.io/unschedulable" in ran.said("failed")["taints"]
    assert "lacks a default class" in ran.said("warning")["claim weights"]
    assert "ReadWriteAll" in look(claim("1Gi", "ReadWriteAll"), deployment).said("failed")["claim weights"]


def test_the_kernels_are_timed_in_a_ready_worker_of_the_model_that_has_a_gpu(team):
    soon(lambda: team.list("serviceaccounts"))

    def add(name, served, **spec):
        pod = worker_pod(ModelDeployment.model_validate(model_deployment(served, **spec)), "decode", Installation())
        team.apply(resource("Pod", name, spec=pod["spec"]) | {"metadata": pod["metadata"] | {"name": name}})
        return name

    add("a-starting", "m")
    start(team, add("b-cpu", "m", engine={"type": "llamacpp"}), "10.0.0.1")
    start(team, add("c-other", "other"), "10.0.0.2")
    cluster = Cluster(team.name, [])
    with pytest.raises(CannotTell, match="no ready worker of m with a GPU"):
        cluster.kernels_command("m", None)
    start(team, add("d", "m"), "10.0.0.3")
    expected = f"kubectl --namespace={team.name} exec d --container=worker -- python3 -m cairn_kernels"
    assert cluster.kernels_command("m", None) == expected.split()
