"""What reaches a pod."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_crds.checks import STORED
from cairn_crds.definition import KINDS, chart_template, definition_yaml
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.revision import revision
from cairn_operator.base_pod import literal
from cairn_operator.installation import Installation
from cairn_operator.merge import merge
from cairn_operator.render import render
from tests.rigs.kube import GPU, model_deployment
from tests.rigs.services import ROOT
from tests.rigs.specs import EVERY_FIELD, LLAMACPP, SGLANG


def parsed(**spec):
    return ModelDeployment.model_validate(model_deployment("flash", **spec))


class Pool:
    def __init__(self, role, **spec):
        objects = render(parsed(**spec), Installation())
        [self.workload] = [one for one in objects if one["metadata"]["name"].startswith(f"flash-{role}-")]
        self.metadata, self.pod = (self.workload["spec"]["template"][part] for part in ("metadata", "spec"))
        self.container = self.pod["containers"][0]
        self.command = self.container["command"]
        self.env = {one["name"]: one.get("value") or one["valueFrom"] for one in self.container["env"]}
        self.flags = {word.partition("=")[0]: word.partition("=")[2] for word in self.command}
        self.engine_model = self.command[self.command.index("serve") + 1] if "serve" in self.command else None


def test_the_definitions_are_current():
    for plural in KINDS:
        assert (ROOT / f"crds/{plural}.yaml").read_text() == definition_yaml(plural), "run `make crds`"
    assert (ROOT / "charts/cairn/templates/crds.yaml").read_text() == chart_template(), "run `make crds`"
    assert "{{" not in definition_yaml(), "Helm would read it as its own"


def test_every_field_reaches_a_vllm_pod():
    decode = Pool("decode", **EVERY_FIELD)
    assert (decode.workload["kind"], decode.workload["spec"]["replicas"]) == ("Deployment", 3)
    assert decode.command[:2] == ["vllm", "serve"]
    assert decode.engine_model.startswith("/models/cairn/org--repo-")
    assert decode.command[-3:] == ["--block-size", "256", "--scheduling-policy=priority"]
    wanted = {
        "--served-model-name": "Flash 2",
        "--max-model-len": "393216",
        "--trust-remote-code": "",
        "--enable-auto-tool-choice": "",
        "--tool-call-parser": "tools_v4",
        "--reasoning-parser": "thoughts_v4",
        "--prefix-match-unit": "32",
        "--tensor-parallel-size": "2",
        "--pipeline-parallel-size": "1",
        "--enable-expert-parallel": "",
        "--shutdown-timeout": "120",
    }
    assert wanted.items() <= decode.flags.items()
    assert json.loads(decode.flags["--kv-transfer-config"]) == {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"backends": ["LIBFABRIC"]},
    }
    assert decode.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "$(CAIRN_POD_IP)"
    assert decode.env["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert (decode.env["VLLM_NO_USAGE_STATS"], decode.env["NODE"]) == (
        "0",
        {"fieldRef": {"fieldPath": "spec.nodeName"}},
    )
    assert decode.container["image"] == "example.com/vllm:1"
    assert decode.container["resources"] == {"limits": {GPU: 2, "cpu": 8, "memory": "200Gi"}}
    assert list(decode.pod["nodeSelector"].values()) == ["blackwell", "12", "0"]
    assert [toleration["key"] for toleration in decode.pod["tolerations"]] == [GPU, "spot"]
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "weights"}} in decode.pod["volumes"]
    assert decode.pod["imagePullSecrets"] == [{"name": "registry"}]
    assert decode.pod["terminationGracePeriodSeconds"] > 120
    assert (decode.metadata["labels"]["pool"], decode.metadata["annotations"]["note"]) == ("any", "mine")


def test_offload_stands_beside_nixl_and_has_room_in_shared_memory():
    offload = {"checkpoints": {"capacityPerWorker": "256Gi"}}
    decode = Pool("decode", prefill={}, **offload)
    nixl, host = json.loads(decode.flags["--kv-transfer-config"])["kv_connector_extra_config"]["connectors"]
    assert nixl["kv_role"] == "kv_consumer"
    assert host["kv_connector_extra_config"] == {"cpu_bytes_to_use": 256 * 2**30, "offload_prompt_only": False}
    assert json.loads(Pool("decode", **offload).flags["--kv-transfer-config"]) == host
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "276Gi"}} in decode.pod["volumes"]
    assert revision(parsed(**offload)) != revision(parsed())


def test_a_pool_across_nodes_is_a_stateful_set_behind_the_launcher():
    prefill = Pool("prefill", **EVERY_FIELD)
    assert (prefill.workload["kind"], prefill.workload["spec"]["replicas"]) == ("StatefulSet", 4)
    assert prefill.command[2:4] == ["cairn_worker.launcher", "--nodes=2"]
    assert prefill.command[-5:-2] == ["--block-size", "256", "--max-num-seqs=8"]
    wanted = {"--tensor-parallel-size": "2", "--pipeline-parallel-size": "1", "--distributed-executor-backend": "ray"}
    wanted |= {"--data-parallel-size": "4", "--data-parallel-size-local": "2", "--data-parallel-backend": "ray"}
    assert wanted.items() <= prefill.flags.items()
    assert "kv_producer" in prefill.flags["--kv-transfer-config"]
    assert (prefill.container["resources"]["limits"][GPU], prefill.metadata["labels"]["pool"]) == (4, "prefill")


def test_the_download_fills_the_folder_that_the_workers_read():
    [job] = [one for one in render(parsed(**EVERY_FIELD), Installation()) if one["kind"] == "Job"]
    pod, decode = job["spec"]["template"]["spec"], Pool("decode", **EVERY_FIELD)
    assert {f"--folder={decode.engine_model}", "--source-revision=v2"} <= set(pod["containers"][0]["command"])
    assert (pod["nodeSelector"], pod["imagePullSecrets"]) == (decode.pod["nodeSelector"], [{"name": "registry"}])
    assert "--revision" not in decode.flags


def test_the_commit_is_sought_with_the_workers_token_mirror_and_volumes():
    worker = {"name": "worker", "envFrom": [{"secretRef": {"name": "proxy"}}]}
    spec = {
        "model": {"source": "hf://a/b", "revision": "v2", "tokenSecretRef": {"name": "hub", "key": "token"}},
        "engine": {"env": [{"name": "HF_ENDPOINT", "value": "https://mirror.example"}]},
        "podTemplate": {"spec": {"containers": [worker], "volumes": [{"name": "ca", "configMap": {"name": "ca"}}]}},
    }
    [job] = [one for one in render(parsed(**spec), Installation()) if one["kind"] == "Job"]
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert {one["name"] for one in container["env"]} == {"HOME", "USER", "HF_TOKEN", "HF_ENDPOINT"}
    assert (container["command"][-1], container["envFrom"]) == ("--source-revision=v2", worker["envFrom"])
    assert (pod["volumes"], "limits" in container["resources"]) == (Pool("decode", **spec).pod["volumes"], False)


def test_the_check_has_the_workers_token_and_neither_their_gpus_nor_their_weights():
    deployment = parsed(**EVERY_FIELD | {"rollout": {"check": {"enabled": True, "tokenLimit": 4000}}})
    secret, _, job, *_ = render(deployment, Installation())
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert {f"--revision={revision(deployment)}", "--token-limit=4000"} <= set(container["command"])
    secrets = [
        variable["valueFrom"]["secretKeyRef"]["name"] for variable in container["env"] if "valueFrom" in variable
    ]
    assert secrets == [secret["metadata"]["name"]]
    assert ([volume["name"] for volume in pod["volumes"]], "limits" in container["resources"]) == (["scratch"], False)
    assert (job["spec"]["suspend"], pod["imagePullSecrets"]) == (True, [{"name": "registry"}])


def test_the_least_spec_is_one_vllm_worker_on_one_blackwell_card():
    decode = Pool("decode")
    assert (decode.engine_model, decode.container["resources"]["limits"]) == ("org/repo", {GPU: 1})
    assert decode.pod["nodeSelector"] == {f"{GPU}.family": "blackwell"}
    assert not {"--kv-transfer-config", "--enable-auto-tool-choice", "--prefix-match-unit"} & decode.flags.keys()
    assert "nodeSelector" not in Pool("decode", engine=LLAMACPP).pod


def test_workers_are_spread_probed_and_evicted_one_at_a_time():
    objects, decode = render(parsed(prefill={}), Installation()), Pool("decode", prefill={})

    def selects(selector):
        return selector["matchLabels"].items() <= decode.metadata["labels"].items()

    [spread] = decode.pod["topologySpreadConstraints"]
    assert (spread["topologyKey"], selects(spread["labelSelector"])) == ("kubernetes.io/hostname", True)
    budgets = [one["spec"] for one in objects if one["kind"] == "PodDisruptionBudget"]
    assert [(budget["maxUnavailable"], selects(budget["selector"])) for budget in budgets] == [(1, False), (1, True)]
    probes = [decode.container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    assert [probe["httpGet"] for probe in probes] == [{"path": "/health", "port": int(decode.flags["--port"])}] * 3
    assert probes[0]["failureThreshold"] * probes[0]["periodSeconds"] == 3600


@pytest.mark.parametrize(
    ("model", "place", "commit"),
    [
        ({"source": "hf://org/repo", "revision": "abc"}, "org/repo", "abc"),
        ({"source": "pvc://weights/org/repo"}, "/models/org/repo", None),
        ({"source": "file:///opt/my model"}, "/opt/my model", None),
    ],
)
def test_each_kind_of_source(model, place, commit):
    decode = Pool("decode", model=model)
    assert (decode.engine_model, decode.flags.get("--revision")) == (place, commit)


@pytest.mark.parametrize(
    ("pool", "split"),
    [
        ({"gpus": 4, "nodes": 2}, ("4", "2")),
        ({"gpus": 4, "nodes": 2, "parallelism": {"tensor": 8}}, ("8", "1")),
        ({"gpus": 4, "parallelism": {"pipeline": 2}}, ("2", "2")),
        ({"gpus": 0}, ("1", "1")),
        ({"gpus": 8, "nodes": 2, "parallelism": {"data": 4}}, ("4", "1")),
    ],
)
def test_parallelism_uses_every_gpu(pool, split):
    flags = Pool("decode", decode=pool).flags
    assert (flags["--tensor-parallel-size"], flags["--pipeline-parallel-size"]) == split


@pytest.mark.parametrize(("unit", "block"), [(32, "64"), (128, "128"), (24, "192")])
def test_the_block_is_one_that_the_match_unit_divides(unit, block):
    assert Pool("decode", engine={"prefixMatchUnit": unit}).flags["--block-size"] == block


@pytest.mark.parametrize(
    ("spec", "requests"),
    [
        ({}, {"cpu": "4", "memory": "20Gi"}),
        ({"decode": {"gpus": 8}, "checkpoints": {"capacityPerWorker": "256Gi"}}, {"cpu": "18", "memory": "360Gi"}),
        (
            {"engine": SGLANG, "prefill": {}, "checkpoints": {"capacityPerWorker": "1Ti"}},
            {"cpu": "4", "memory": "20Gi"},
        ),
        (
            {"podTemplate": {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"cpu": 2}}}]}}},
            {"memory": "20Gi"},
        ),
        ({"engine": LLAMACPP}, {"cpu": "100m"}),
    ],
)
def test_a_pods_requests_follow_its_gpus_and_its_offload(spec, requests):
    assert Pool("decode", **spec).container["resources"]["requests"] == requests


def test_a_worker_that_sigterm_would_not_drain_waits_until_it_is_idle():
    ranks = {"gpus": 2, "parallelism": {"data": 2}}
    assert "num_requests" in Pool("decode", decode=ranks).container["lifecycle"]["preStop"]["exec"]["command"][-1]
    assert "num_requests" in Pool("decode", decode=ranks | {"nodes": 2}).flags["--before-stop"]
    assert Pool("decode").container["lifecycle"]["preStop"] == {"sleep": {"seconds": 5}}


def test_a_pod_with_rdma_can_pin_memory():
    container = Pool("decode", engine={"transfer": {"rdmaResource": "rdma/ib"}}).container
    assert container["resources"]["limits"] == {GPU: 1, "rdma/ib": 1}
    security = container["securityContext"]
    assert (security["runAsUser"], security["capabilities"]) == (0, {"drop": ["ALL"], "add": ["IPC_LOCK"]})


def test_any_gpu_or_a_part_of_one():
    decode = Pool("decode", accelerator={"family": "any", "resource": "nvidia.com/mig-2g.48gb"})
    assert (decode.pod["nodeSelector"], decode.container["resources"]["limits"]) == ({}, {"nvidia.com/mig-2g.48gb": 1})


def test_what_is_compiled_goes_to_the_one_folder_of_the_claim_that_a_worker_can_write_to():
    [job] = [one for one in render(parsed(**EVERY_FIELD), Installation()) if one["kind"] == "Job"]
    decode = Pool("decode", **EVERY_FIELD)
    weights, compiled = (one for one in decode.container["volumeMounts"] if one["name"] == "models")
    assert (weights["readOnly"], "readOnly" in compiled) == (True, False)
    assert (
        f"--compile-folder=/models/{compiled['subPath']}" in job["spec"]["template"]["spec"]["containers"][0]["command"]
    )
    assert decode.env["VLLM_CACHE_ROOT"].startswith(compiled["mountPath"] + "/")
    assert "VLLM_CACHE_ROOT" not in Pool("decode").env


def test_a_sglang_pod_has_its_template_as_a_file_and_time_for_its_slow_probe():
    template = "{{ messages }} $(HOME)"
    prefill = Pool("prefill", engine=SGLANG, prefill={}, model={"source": "hf://a/b", "chatTemplate": template})
    [volume] = [one for one in prefill.pod["volumes"] if "downwardAPI" in one]
    [item] = volume["downwardAPI"]["items"]
    assert prefill.flags["--chat-template"] == f"/etc/cairn/{item['path']}"
    assert prefill.metadata["annotations"][item["fieldRef"]["fieldPath"].split("'")[1]] == template
    assert prefill.flags["--api-key"] == "$(CAIRN_WORKER_TOKEN)"
    assert {"name": "bootstrap", "containerPort": 8998} in prefill.container["ports"]
    probes = [prefill.container[f"{kind}Probe"] for kind in ("readiness", "liveness")]
    assert [(one["httpGet"]["path"], one["timeoutSeconds"]) for one in probes] == [("/ready", 10), ("/health", 30)]


def test_a_ratio_stands_in_for_the_size_of_sglangs_offload():
    spec = {"engine": SGLANG | {"args": ["--hicache-ratio=3"]}, "checkpoints": {"capacityPerWorker": "256Gi"}}
    flags = Pool("decode", **spec).flags
    assert ("--enable-hierarchical-cache" in flags, "--hicache-size" in flags) == (True, False)


def test_a_pod_template_cannot_take_a_pod_out_of_its_pool():
    labels = {"serving.cairn.dev/role": "prefill"}
    decode = Pool("decode", podTemplate={"metadata": {"labels": labels}})
    assert decode.workload["spec"]["selector"]["matchLabels"].items() <= decode.metadata["labels"].items()


def test_a_pod_template_replaces_what_cannot_be_merged():
    probe = {"exec": {"command": ["true"]}}
    spec = {
        "volumes": [{"name": "scratch", "ephemeral": {}}],
        "containers": [{"name": "worker", "livenessProbe": probe}, {"name": "side", "image": "side"}],
    }
    decode = Pool("decode", podTemplate={"spec": spec})
    assert decode.pod["volumes"][0] == {"name": "scratch", "ephemeral": {}}
    assert decode.container["livenessProbe"].keys() & {"exec", "httpGet"} == {"exec"}
    assert [container["name"] for container in decode.pod["containers"]] == ["worker", "side"]


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_a_chat_template_is_one_argument(engine):
    model = {"source": "hf://a/b", "chatTemplate": "{% if a == 1 %}\n$(HOME){% endif %}"}
    decode = Pool("decode", model=model, engine={"type": engine})
    assert decode.flags["--chat-template"] == "{% if a == 1 %}\n$$(HOME){% endif %}"


def test_a_user_s_text_is_no_variable():
    assert literal(["$(CAIRN_WORKER_TOKEN)", "$(A):$$"], expanding=["A"]) == ["$$(CAIRN_WORKER_TOKEN)", "$(A):$$$$"]


_keys = st.sampled_from(["containers", "resources", "env", "name", "limits", "volumes"])
_anything = st.recursive(
    st.none() | st.integers() | st.just("worker"),
    lambda inner: st.lists(inner) | st.dictionaries(_keys, inner),
    max_leaves=8,
)


@given(st.dictionaries(_keys, _anything))
def test_merging_takes_any_shape_and_changes_neither_side(overlay):
    base = Pool("decode").pod
    before = copy.deepcopy((base, overlay))
    assert merge(base, overlay).keys() >= base.keys()
    assert (base, overlay) == before


RESTARTS_NO_WORKER = {
    "model.aliases": ["other"],
    "model.chatTemplateKwargs": {"thinking": False},
    "reasoning.history": "strip",
    "prefill.replicas": 0,
    "prefill.minTokens": 7,
    "decode.replicas": 9,
    "checkpoints.prefillAhead": True,
    "checkpoints.ttl": "5m",
    "rollout.maxSurge": 5,
    "rollout.check": {"enabled": True},
    "rollout.maxUnavailable": 5,
    "rollout.drainTimeout": "120s",
}
RESTARTS = {
    "model.source": "hf://org/other",
    "model.revision": "v3",
    "model.servedName": "other",
    "model.contextLength": 512,
    "model.trustRemoteCode": False,
    "model.chatTemplate": "{{ messages }}",
    "engine.image": "other",
    "engine.args": [],
    "engine.env": [],
    "engine.kernels": [{"name": "indexer"}],
    "accelerator.computeCapability": "10.0",
    "prefill.args": [],
    "decode.gpus": 4,
    "podTemplate.metadata": {},
    "rollout.drainTimeout": "3m",
}


@pytest.mark.parametrize(
    ("path", "value", "restarts"),
    [(*change, False) for change in RESTARTS_NO_WORKER.items()] + [(*change, True) for change in RESTARTS.items()],
)
def test_the_revision_changes_exactly_when_a_pod_does(path, value, restarts):
    section, field = path.split(".")
    changed = EVERY_FIELD | {section: EVERY_FIELD[section] | {field: value}}
    assert (revision(parsed(**changed)) != revision(parsed(**EVERY_FIELD))) == restarts
    for role in ("prefill", "decode"):
        assert (Pool(role, **changed).pod != Pool(role, **EVERY_FIELD).pod) == restarts


def test_revisions_stay_the_same_across_releases():
    """A change here would restart every worker of every cluster at its next upgrade."""
    first = copy.deepcopy(EVERY_FIELD)
    first["prefill"]["parallelism"] = {"tensor": 2, "pipeline": 4}
    del first["engine"]["transfer"]
    documents = [model_deployment("flash", **spec) for spec in ({}, {"engine": LLAMACPP}, first)]
    assert [revision(ModelDeployment.model_validate(one, context=STORED)) for one in documents] == [
        "7c3ff3323d",
        "03204a8f87",
        "8f99cedd2e",
    ]


def test_long_lists_are_merged_in_linear_time():
    """Otherwise this would take ten minutes, and so meet the test's timeout."""
    base, overlay = ([{"name": f"{prefix}{number}"} for number in range(200_000)] for prefix in "ab")
    assert merge(base, overlay, "env") == base + overlay


def test_an_image_is_mounted_as_the_weights():
    resource = model_deployment("m", model={"source": "oci://example.com/coder:1//models"})
    pod = render(ModelDeployment.model_validate(resource), Installation())[-1]["spec"]["template"]["spec"]
    assert {"name": "models", "image": {"reference": "example.com/coder:1"}} in pod["volumes"]
    assert pod["containers"][0]["command"][4:7] == ["vllm", "serve", "/models/models"]


def test_a_pinned_image_is_the_engines_and_not_the_downloads():
    deployment = ModelDeployment.model_validate(model_deployment("m", model={"source": "s3://models/coder"}))
    pod = render(deployment, Installation(pinned_image="example.com/old:1"))[-1]["spec"]["template"]["spec"]
    images = [one["image"] for one in (*pod["initContainers"], *pod["containers"])]
    assert images == [Installation().downloader_image, "example.com/old:1"]
