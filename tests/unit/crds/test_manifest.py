from pathlib import Path

import pytest

from cairn_crds.manifest import ManifestError, load_manifest
from cairn_crds.quantities import to_bytes, to_number, to_seconds

HEAD = "apiVersion: serving.cairn.dev/v1alpha1\nkind: ModelDeployment\nmetadata: {name: flash}\n"
LEAST = HEAD + "spec:\n  model: {source: 'hf://org/repo'}\n"
TEAM = "---\n" + HEAD.replace("ModelDeployment", "Team") + "spec:\n  keysSecretRef: {name: keys}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "m.yaml").write_bytes(text.encode(encoding))
        return load_manifest(tmp_path / "m.yaml").deployments

    return load


def test_a_source_is_all_that_is_needed(load):
    [deployment] = load(LEAST)
    spec = deployment.spec
    assert (deployment.served_name, spec.engine.type) == ("flash", "vllm")
    assert (spec.replicas("prefill"), spec.replicas("decode")) == (0, 1)
    assert (spec.checkpoints.prefill_ahead, spec.checkpoints.ttl_s) == (True, 3600)
    assert load(LEAST + "  prefill: {}\n")[0].spec.prefill.min_tokens == 1024


def test_every_example_loads():
    examples = list((Path(__file__).parents[3] / "examples").glob("*.yaml"))
    assert examples
    assert all(load_manifest(example) for example in examples)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LEAST.replace("\n", "\r\n"), "utf-8-sig"),
        (LEAST, "utf-16"),
        (f"---\n# a comment\n---\n{LEAST}---\n", "utf-8"),
        (LEAST + "  prefill:\n  decode:\n    replicas:\n", "utf-8"),
        (LEAST + "  checkpoints: {prefillAhead: yes}\n", "utf-8"),
        (LEAST.replace("name: flash", "name: flash, uid: x, generation: 2") + "status: {revision: r}\n", "utf-8"),
        (LEAST + TEAM + "  models: ['*']\n", "utf-8"),
        (LEAST + "---\n{apiVersion: v1, kind: PersistentVolumeClaim}\n", "utf-8"),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(load, text, encoding):
    assert load(text, encoding) == load(LEAST)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no ModelDeployment"),
        ("- a\n", "must be a mapping"),
        (HEAD, "spec is required"),
        (HEAD + "spec: {model: {}}", "spec.model.source is required"),
        (HEAD + "spec: {model: org/repo}", "spec.model: should be a mapping"),
        (LEAST + "  decode: {replcas: 2}", "spec.decode: unknown field 'replcas'; did you mean replicas?"),
        (LEAST + "  prefill: {min_tokens: 2}", "did you mean minTokens?"),
        (LEAST + "  decode: {replicas: -1}", "spec.decode.replicas: should be greater than or equal to 0, not -1"),
        (LEAST + "  decode: {replicas: true}", "spec.decode.replicas: should be a valid integer"),
        (LEAST + "  engine: {type: tgi}", "spec.engine.type: should be 'vllm', 'sglang' or 'llamacpp'"),
        (LEAST + "  engine: {args: [--parallel, 2]}", "spec.engine.args.1: should be text, not 2; put it in quotes"),
        (LEAST + "  checkpoints: {capacityPerWorker: 4GB}", "'4GB' is not a size"),
        (LEAST + "  checkpoints: {ttl: 60}", "'60' is not a duration"),
        (LEAST + "  podTemplate: {spec: &a {affinity: *a}}", "recursive"),
        (LEAST + "\tdecode: {}", "line 6: not valid YAML"),
        (LEAST.replace("hf://", "gs://"), "write hf://OWNER/REPOSITORY, s3://BUCKET/PATH, oci://"),
        (
            LEAST.replace("'hf://org/repo'", "'file:///m', revision: main"),
            "spec.model.revision: is only for an hf:// source",
        ),
        (LEAST.replace("flash", "Flash_1"), "metadata.name: 'Flash_1' must be"),
        (LEAST.replace("ModelDeployment", "Pod"), "kind: 'Pod' is not supported"),
        (LEAST.replace("ModelDeployment", "[]"), "kind: [] is not supported"),
        (LEAST + TEAM, "spec.models is required"),
        (LEAST + TEAM + "  models: []", "spec.models: [] names no model"),
        (LEAST + TEAM + "  models: '*'", "spec.models: should be a list, not '*'; put it in [brackets]"),
        (LEAST + TEAM + "  models: [a]\n  limits: {requestsPerMin: 1}", "did you mean requestsPerMinute?"),
        (LEAST + TEAM + "  models: [a]\n  limits: {concurrentRequests: 0}", "greater than or equal to 1"),
        (LEAST.replace("v1alpha1", "v2"), "apiVersion: should be 'serving.cairn.dev/v1alpha1'"),
        (f"{LEAST}---\n{LEAST.replace('flash', 'b').replace('{source', '{aliases: [flash], source')}", "name 'flash'"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(ManifestError) as refusal:
        load(text)
    assert cause in str(refusal.value)


def test_a_date_is_text_and_anchors_merge(load):
    [deployment] = load(LEAST + "  podTemplate: {metadata: {labels: &a {at: 2026-12-25}, annotations: {<<: *a}}}")
    assert deployment.spec.pod_template.metadata.annotations == {"at": "2026-12-25"}


def test_a_bad_secret_is_not_quoted(load):
    with pytest.raises(ManifestError, match=r"stringData\.token") as refusal:
        load(LEAST + "---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {token: 987654}}")
    assert "987654" not in str(refusal.value)


def test_quantities():
    assert [to_bytes(size) for size in ("256Gi", "1.5Ki", "2G", "7", 7)] == [2**38, 1536, 2 * 10**9, 7, 7]
    assert [to_number(amount) for amount in ("1500m", "1e3", "1Pi")] == [1.5, 1000, 2**50]
    assert [to_seconds(duration) for duration in ("90s", "10m", "1h30m")] == [90, 600, 5400]
