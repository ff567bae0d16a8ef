from pathlib import Path

import pytest

from cairn_crds.model_deployment import ModelDeployment
from cairn_worker.command import CommandError, Site, parse_settings, revision, worker_arguments

SITE = Site(Path("/models/a b.gguf"), Path("/store"), "127.0.0.1", 9000, threads=2)


def deployment(model=None, args=(), engine="llamacpp", **spec):
    spec |= {"model": {"source": "hf://a/b", **(model or {})}, "engine": {"type": engine, "args": list(args)}}
    head = {"apiVersion": "serving.cairn.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "m"}}
    return ModelDeployment.model_validate(head | {"spec": spec})


def test_the_spec_reaches_the_worker():
    model = {"servedName": "--odd name", "contextLength": 4096}
    spec = deployment(model, ["-np", "2", "--threads=7"], checkpoints={"capacityPerWorker": "1Mi", "ttl": "2m"})
    settings = parse_settings(worker_arguments(spec, SITE))
    assert (settings.served_name, settings.model_path, settings.context_length) == ("--odd name", SITE.model_path, 4096)
    assert (settings.parallel, settings.threads, settings.capacity_bytes, settings.ttl_s) == (2, 7, 2**20, 120)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (deployment(args=["--port", "1"]), "'--port' is refused"),
        (deployment(args=["--parallel", "0"]), "'0' is not a number of 1 or more"),
        (deployment(engine="vllm"), "Set it to llamacpp"),
    ],
)
def test_what_the_worker_cannot_do_is_refused(spec, cause):
    with pytest.raises(CommandError, match=cause):
        worker_arguments(spec, SITE)


def test_a_revision_changes_only_with_what_restarts_a_worker():
    same = [deployment(), deployment({"aliases": ["x"]}), deployment(decode={"replicas": 9}, prefill={"minTokens": 9})]
    other = [deployment({"source": "hf://a/c"}), deployment({"contextLength": 512}), deployment(args=["-np", "1"])]
    assert len(set(map(revision, same))) == 1
    assert len(set(map(revision, same + other))) == 4
