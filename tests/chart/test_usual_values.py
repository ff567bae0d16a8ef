"""The values that a platform team expects of any chart."""

import json
from dataclasses import replace

import pytest

from cairn_operator.installation import Installation
from tests.chart.test_chart import COMPONENTS, EXPOSED, container, env, pod, render

pytestmark = pytest.mark.smoke

ON = {"enabled": True}
WORKERS = [{"namespace": "a", "name": "m"}]
ALL_OBJECTS = EXPOSED | {"monitoring": {"monitors": ON | {"workers": WORKERS}, "alerts": ON, "dashboard": ON}}


def definitions(objects):
    return {name for name in objects if name.startswith("CustomResourceDefinition/")}


def test_common_labels_and_annotations_reach_every_object_and_no_selector():
    plain = render(ALL_OBJECTS)
    marked = render(ALL_OBJECTS | {"commonLabels": {"cost": "7"}, "commonAnnotations": {"owner": "ai"}})
    for name in marked.keys() - definitions(marked):
        metadata = marked[name]["metadata"]
        assert (metadata["labels"].pop("cost"), metadata["annotations"].pop("owner")) == ("7", "ai"), name
        if not metadata["annotations"]:
            del metadata["annotations"]
    assert [pod(marked, name)["metadata"]["labels"].pop("cost") for name in COMPONENTS] == ["7"] * 3
    assert marked == plain


@pytest.mark.parametrize("component", COMPONENTS)
def test_a_pods_labels_and_annotations_are_its_own(component):
    common = {"commonLabels": {"tier": "any"}}
    objects = render(common | {component: {"podLabels": {"tier": "own"}, "podAnnotations": {"mesh": "off"}}})
    metadata = pod(objects, component)["metadata"]
    assert (metadata["labels"]["tier"], metadata.pop("annotations")) == ("own", {"mesh": "off"})
    metadata["labels"]["tier"] = "any"
    assert objects == render(common)


def test_the_endpoints_service_has_annotations_of_its_own():
    objects = render({"commonAnnotations": {"a": "1", "b": "1"}, "router": {"service": {"annotations": {"b": "2"}}}})
    assert objects["Service/cairn"]["metadata"]["annotations"] == {"a": "1", "b": "2"}
    assert objects["Service/cairn-metrics"]["metadata"]["annotations"] == {"a": "1", "b": "1"}


def test_affinity_and_priority_reach_every_pod():
    terms = [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    objects = render(values := {"affinity": affinity, "priorityClassName": "high"})
    assert all(pod(objects, name)["spec"].items() >= values.items() for name in COMPONENTS)


def test_variables_are_added_to_the_charts_own():
    secret, origins = {"name": "proxy", "key": "url"}, ["https://app.example", "http://[::1]:5173"]
    router = {"env": [{"name": "PROXY", "valueFrom": {"secretKeyRef": secret}}], "corsOrigins": origins}
    plain, objects = render(), render({"router": router, "operator": {"env": [{"name": "TZ", "value": "UTC"}]}})
    assert env(objects, "router") == env(plain, "router") | {"PROXY": secret, "CAIRN_CORS_ORIGINS": ",".join(origins)}
    assert env(objects, "operator") == env(plain, "operator") | {"TZ": "UTC"}


def test_each_digest_pins_its_own_image():
    own, vllm = "sha256:" + "a" * 64, "sha256:" + "b" * 64
    objects = render({"image": {"tag": "1", "digests": {"control-plane": own, "vllm": vllm}}})
    flags = dict(flag.split("=", 1) for flag in container(objects, "operator")["args"])
    images = {container(objects, name)["image"] for name in ("router", "operator")} | {flags["--control-plane-image"]}
    assert images == {f"localhost/cairn-control-plane:1@{own}"}
    told = Installation(worker_image=flags["--worker-image"], worker_digests=json.loads(flags["--worker-digests"]))
    assert (told.image("vllm"), told.downloader_image) == (
        f"localhost/cairn-vllm:1@{vllm}",
        "localhost/cairn-llamacpp:1",
    )
    # A revision's second pool takes the image of its first.
    assert replace(told, worker_image="earlier:0").image("vllm") == "earlier:0"


def test_the_definitions_can_be_left_out():
    plain = render()
    assert len(definitions(plain)) == 3
    assert render({"crds": {"install": False}}).keys() == plain.keys() - definitions(plain)


def test_new_values_have_their_defaults_when_an_upgrade_reuses_the_old_ones():
    missing = dict.fromkeys(("crds", "rbac", "commonLabels", "commonAnnotations", "affinity", "priorityClassName"))
    of_pods = dict.fromkeys(("podLabels", "podAnnotations"))
    missing |= {"image": {"digests": None}, "router": of_pods | {"service": {"annotations": None}}, "redis": of_pods}
    assert render(EXPOSED | missing) == render(EXPOSED)
