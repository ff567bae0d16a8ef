import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.installation import Installation
from cairn_operator.naming import ENGINE, NODES, RANKS, REVISION, SERVED_NAME
from cairn_operator.worker_pod import worker_pod
from cairn_operator.workers import read_workers
from tests.rigs.kube import GPU, model_deployment


@pytest.mark.parametrize(
    ("claimed", "gpus", "ranks"), [("4", "8", 4), ("999", "2", 2), ("999", "0", 1), ("999", "999", 16), ("²", "8", 1)]
)
def test_a_worker_has_no_more_ranks_than_gpus(claimed, gpus, ranks):
    pod = worker_pod(ModelDeployment.model_validate(model_deployment("m")), "decode", Installation())
    pod["metadata"] |= {"name": "pod", "namespace": "team"}
    pod["metadata"]["annotations"][RANKS] = claimed
    pod["spec"]["containers"][0]["resources"]["limits"][GPU] = gpus
    [worker] = read_workers([pod | {"status": {"podIP": "10.0.0.1"}}])
    assert len({entry.address for entry in worker.entries([])}) == ranks


def test_a_pod_with_an_empty_revision_is_no_worker():
    pod = worker_pod(ModelDeployment.model_validate(model_deployment("m")), "decode", Installation())
    pod["metadata"]["labels"][REVISION] = ""
    assert read_workers([pod]) == []


@pytest.mark.parametrize("text", ["x", "0", "", "9" * 5000, None])
@pytest.mark.parametrize("name", ["apps.kubernetes.io/pod-index", NODES, ENGINE, SERVED_NAME])
def test_no_label_or_annotation_keeps_the_other_pods_from_being_read(name, text):
    pods = [worker_pod(ModelDeployment.model_validate(model_deployment("m")), "decode", Installation()) for _ in "ab"]
    for number, pod in enumerate(pods):
        pod["metadata"] |= {"name": str(number), "namespace": "team"}
        pod["status"] = {"podIP": "10.0.0.1"}
    for fields in map(pods[1]["metadata"].get, ("labels", "annotations")):
        fields.pop(name, None) if text is None else fields.update({name: text})
    assert "team/0" in [entry.name for worker in read_workers(pods) for entry in worker.entries([])]
