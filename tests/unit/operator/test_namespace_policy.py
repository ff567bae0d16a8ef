"""In Cairn's own namespace, a ModelDeployment may have only fields that are known to be harmless."""

import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_operator.installation import Installation
from cairn_operator.namespace_policy import forbidden_fields
from tests.rigs.kube import model_deployment


def forbidden(namespace, spec):
    document = model_deployment("m", **spec) | {"metadata": {"name": "m", "namespace": namespace}}
    return forbidden_fields(ModelDeployment.model_validate(document), Installation("cairn"))


def pod(**spec):
    return {"podTemplate": {"spec": spec}}


@pytest.mark.parametrize(
    "spec",
    [
        pod(serviceAccount="cairn-operator"),
        pod(imagePullSecrets=[{"name": "cairn-redis"}]),
        pod(initContainers=[{"name": "a", "image": "a"}]),
        pod(aFieldOfALaterKubernetes=True),
        pod(containers=[{"name": "worker", "env": [{"name": "A", "valueFrom": {"secretKeyRef": {}}}]}]),
        pod(containers=[{"name": "worker", "resources": {"limits": {"rdma/ib": 1}}}]),
        {"decode": pod(hostPID=True)},
        {"accelerator": {"resource": "nvidia.com/hostdev", "family": "any"}},
        {"podTemplate": {"metadata": {"annotations": {"injector.example/secret": "cairn-redis"}}}},
        {"engine": {"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}]}},
        {"model": {"source": "pvc://redis-data"}},
        {"model": {"source": "hf://a/b", "cache": {"claimName": "redis-data"}}},
    ],
)
def test_a_field_is_forbidden_there_alone(spec):
    assert (len(forbidden("cairn", spec)), forbidden("models", spec)) == (1, [])


def test_placement_resources_and_plain_variables_are_allowed():
    spec = pod(nodeSelector={"a.io/b": "c"}, containers=[{"name": "worker", "resources": {"limits": {"cpu": 1}}}])
    spec["podTemplate"]["metadata"] = {"annotations": {"restarted": "today"}}
    assert forbidden("cairn", spec | {"engine": {"env": [{"name": "HF_ENDPOINT", "value": "x"}]}}) == []
