"""Whatever a namespace puts in its own objects, the catalog follows its pods' addresses."""

import math
from contextlib import suppress
from unittest.mock import AsyncMock, MagicMock

import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_crds.status import Status
from cairn_operator import naming, reconciler
from cairn_operator.catalog_publisher import ObjectKey
from cairn_operator.installation import Installation
from cairn_operator.kube import ApiError
from cairn_operator.observed import MAX_WORKLOADS, Observed
from cairn_operator.plan import make_plan
from cairn_operator.reconciler import Reconciler

RESOURCE = {
    "apiVersion": "serving.cairn.dev/v1alpha1",
    "kind": "ModelDeployment",
    "metadata": {"name": "m", "namespace": "a", "uid": "m", "generation": 1},
    "spec": {"model": {"source": "file:///m"}},
}
LABELS = naming.MANAGED | {naming.DEPLOYMENT: "m", naming.ROLE: "decode", naming.REVISION: "r"}
ANNOTATIONS = {naming.ENGINE: "vllm", naming.NODES: "1", naming.SERVED_NAME: "m"}


class Published(Exception):
    pass


def owned(kind, name, owner, **fields):
    metadata = {"name": name, "namespace": "a", "uid": name, "labels": LABELS, "annotations": ANNOTATIONS}
    metadata |= {"ownerReferences": [{"uid": owner, "controller": True}], "creationTimestamp": "2020-01-01T00:00:00Z"}
    return {"kind": kind, "metadata": metadata, **fields}


async def publisher_after_a_pass(gpus="1", events=()):
    spec = {"containers": [{"name": "worker", "image": "i", "resources": {"limits": {"nvidia.com/gpu": gpus}}}]}
    statuses = [{"podIP": "10.0.0.1"}, {"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}]
    template = {"metadata": {"annotations": ANNOTATIONS}, "spec": spec}
    objects = {
        "Deployment": [owned("Deployment", "d", "m", spec={"replicas": 2, "template": template})],
        "ReplicaSet": [owned("ReplicaSet", "r", "d")],
        "Pod": [owned("Pod", f"p{number}", "r", spec=spec, status=one) for number, one in enumerate(statuses)],
        "Event": events,
    }
    kube = AsyncMock()
    kube.get.side_effect = lambda kind, *_: RESOURCE if kind == "ModelDeployment" else None
    kube.list.side_effect = lambda kind, *_, **__: objects.get(kind, [])
    publisher = MagicMock(resynced_at=-math.inf, put=AsyncMock(side_effect=Published), put_workers=AsyncMock())
    publisher.taken.return_value, publisher.token.return_value = {}, "token"
    autoscaling = MagicMock(sized=lambda key, deployment, before: deployment)
    with suppress(Published, ZeroDivisionError, ApiError):
        await Reconciler(kube, AsyncMock(), publisher, autoscaling, Installation()).reconcile(ObjectKey("a", "m"))
    return publisher


@pytest.mark.parametrize("odd", [{"gpus": "1e400"}, {"events": [{"involvedObject": {"uid": "p1"}}]}])
async def test_an_odd_pod_or_event_fails_no_pass(odd):
    (await publisher_after_a_pass(**odd)).put.assert_awaited_once()


@pytest.mark.parametrize(("failing", "workers"), [(["find_problems"], 1), (["find_problems", "Observed"], 0)])
async def test_a_pass_that_fails_leaves_no_old_address(monkeypatch, failing, workers):
    for name in failing:
        monkeypatch.setattr(reconciler, name, MagicMock(side_effect=ZeroDivisionError))
    _, entries = (await publisher_after_a_pass()).put_workers.await_args.args
    assert len(entries) == workers


async def test_nor_does_one_that_the_api_server_goes_on_refusing(monkeypatch):
    monkeypatch.setattr(reconciler, "observe", AsyncMock(side_effect=ApiError(403, "Forbidden")))
    (await publisher_after_a_pass()).put_workers.assert_awaited_once()


def test_a_plan_keeps_a_bounded_number_of_workloads_and_among_them_those_that_serve():
    template = {"metadata": {"annotations": ANNOTATIONS}}
    workloads = [owned("Deployment", str(n), "m", spec={"replicas": 2000, "template": template}) for n in range(350)]
    for one in workloads:
        one["metadata"]["labels"] = LABELS | {naming.REVISION: one["metadata"]["name"]}
    observed = Observed(workloads, status=Status.model_validate({"servingRevisions": ["0"]}))
    deployment = ModelDeployment.model_validate(RESOURCE | {"metadata": {"name": "m", "namespace": "a"}})
    assert make_plan(deployment, observed, Installation(), "token").delete == workloads[1 : 1 - MAX_WORKLOADS]


def test_a_variable_whose_name_is_no_string_is_left_for_the_api_server_to_refuse():
    template = {"spec": {"containers": [{"name": "worker", "env": [{"name": ["x"]}]}]}}
    spec = {"model": {"source": "hf://a/b"}, "podTemplate": template}
    deployment = ModelDeployment.model_validate(RESOURCE | {"metadata": {"name": "m", "namespace": "a"}, "spec": spec})
    job = make_plan(deployment, Observed(), Installation(), "token").job
    assert {"name": ["x"]} in job["spec"]["template"]["spec"]["containers"][0]["env"]
