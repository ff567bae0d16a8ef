"""Which files, of which commit, a start loads: with a hub, and after a download that was cut short."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from cairn_engines.weights import Weights
from cairn_worker.weights.gguf_file import find_gguf
from cairn_worker.weights.sources import SourceError
from tests.rigs.facade import serving
from tests.rigs.hub import hub
from tests.rigs.services import cairn, eventually, manifest

OLD, NEW = "a" * 40, "b" * 40
SHARDS = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
FIND = """
from cairn_engines.weights import Weights
from cairn_worker.weights.gguf_file import find_gguf, find_projector
weights = Weights("hf://org/repo", file={file!r}, projector={projector!r})
model = find_gguf(weights)
{between}
print(model, find_projector(weights))
"""
# It notes its arguments, and serves its port.
VLLM = """#!/bin/sh
case $2 in --help=*) exit;; esac
echo "$@" >> "$(dirname "$0")/starts"
for word; do case $word in --port=*) port=${word#--port=};; esac; done
exec "$TEST_PYTHON" -m http.server --bind 127.0.0.1 --directory "$(dirname "$0")" "$port"
"""


class Repository:
    def __init__(self, folder, url):
        self.folder, self.environment = folder, {"HF_ENDPOINT": url, "HF_HOME": str(folder / "hf")}

    def push(self, commit, names, texts=None):
        (self.folder / commit).mkdir()
        # The hub's cache takes files of one size for the same file.
        for size, name in enumerate(names):
            (self.folder / commit / name).write_text((texts or {}).get(name, "GGUF" + " " * size))
        (self.folder / "main").write_text(commit)

    def cached(self, name):
        return self.folder / "hf/hub/models--org--repo/snapshots" / OLD / name

    def python(self, *arguments, offline=False):
        environment = os.environ | self.environment | {"HF_HUB_OFFLINE": str(int(offline))}
        return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)

    def find(self, file=None, projector=None, between="", **options):
        return self.python("-c", FIND.format(file=file, projector=projector, between=between), **options)


@pytest.fixture
def repository(tmp_path):
    with serving(hub(tmp_path)) as server:
        yield Repository(tmp_path, server.url)


@pytest.mark.slow
def test_a_revision_is_resolved_to_its_commit_only_with_the_token(tmp_path):
    code = "from cairn_worker.weights.sources import hub_files; print(hub_files('org/repo', None, %r).commit)"
    with serving(hub(tmp_path, "hf_secret")) as server:
        repository = Repository(tmp_path, server.url)
        repository.push(OLD, SHARDS)
        assert repository.python("-c", code % "hf_secret").stdout.strip() == OLD
        assert "needs a token" in repository.python("-c", code % None).stderr


@pytest.mark.slow
def test_a_model_and_its_projector_are_of_one_commit(repository):
    for commit in (NEW, OLD):
        repository.push(commit, ["m.gguf", "mmproj.gguf"])
    found = repository.find(projector="mmproj.gguf", between=f"open('{repository.folder}/main', 'w').write('{NEW}')")
    assert found.stdout.split() == [str(repository.cached(name)) for name in ("m.gguf", "mmproj.gguf")]


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False], ids=["our download", "another program's"])
@pytest.mark.parametrize("lost", [*SHARDS, "mmproj.gguf"])
def test_an_offline_start_refuses_a_partial_download(repository, lost, listed):
    repository.push(OLD, [*SHARDS, "mmproj.gguf"])
    whole = repository.find(projector="mmproj.gguf").stdout
    if not listed:
        shutil.rmtree(repository.folder / "hf/assets", ignore_errors=True)
    assert repository.find(projector="mmproj.gguf", offline=True).stdout == whole != ""
    repository.cached(lost).unlink()
    assert f"{lost} has not been downloaded, and Hugging Face cannot be reached" in (
        repository.find(projector="mmproj.gguf", offline=True).stderr
    )


@pytest.mark.slow
def test_an_offline_start_does_not_take_the_one_downloaded_file_for_the_only_one(repository):
    repository.push(OLD, ["m-Q2_K.gguf", "m-Q8_0.gguf"])
    assert repository.find("Q2_K").returncode == 0
    assert "one of these: m-Q2_K.gguf, m-Q8_0.gguf" in repository.find(offline=True).stderr


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path):
    (tmp_path / SHARDS[0]).write_text("GGUF")
    with pytest.raises(SourceError, match=f"the shard {SHARDS[1]} is missing"):
        find_gguf(Weights(f"file://{tmp_path}"))


@pytest.mark.slow
def test_only_its_owner_can_read_a_converted_file(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    assert find_gguf(Weights("hf://HuggingFaceTB/SmolLM2-135M-Instruct")).stat().st_mode & 0o777 == 0o600


def test_weights_that_are_cut_short_are_not_converted_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    sizes = ["num_attention_heads", "num_key_value_heads", "num_hidden_layers", "max_position_embeddings"]
    sizes += ["hidden_size", "intermediate_size", "rms_norm_eps", "rope_theta", "bos_token_id", "eos_token_id"]
    splitters = {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]}
    tokenizer = {"pre_tokenizer": splitters, "model": {"vocab": {"a": 0}, "merges": ["a a"]}, "added_tokens": []}
    documents = {"config": dict.fromkeys(sizes, 1) | {"model_type": "llama"}, "tokenizer": tokenizer}
    for name, document in (documents | {"tokenizer_config": {}}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    (tmp_path / "model.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    with pytest.raises(SourceError, match=r"model\.safetensors is cut short"):
        find_gguf(Weights(f"file://{tmp_path}"))
    assert not [*tmp_path.glob("*.gguf"), *tmp_path.glob("*.partial")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (["pytorch_model.bin"], ["adapter_model.safetensors", "m.gguf"]),
        (["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin"], ["model_head.safetensors"]),
        (["m.gguf", "head.safetensors"], []),
        (["model.safetensors.index.json", "model-00001-of-00001.safetensors"], ["pytorch_model.bin", "m.onnx"]),
    ],
)
def test_the_download_for_vllm_has_the_real_weights(repository, wanted, unwanted):
    repository.push(OLD, ["config.json", *wanted, *unwanted])
    folder = repository.folder / "claim"
    flags = ["--source=hf://org/repo", f"--folder={folder}", f"--report={repository.folder / 'report'}"]
    assert repository.python("-m", "cairn_worker.weights.download", *flags).stdout.strip() == OLD
    assert {file.name for file in folder.glob("[!.]*")} == {"config.json", *wanted}


def vllm_up(repository, **variables):
    """The hub is named only in the deployment's own environment."""
    (vllm := repository.folder / "vllm").write_text(VLLM)
    vllm.chmod(0o700)
    env = [{"name": name, "value": value} for name, value in (repository.environment | variables).items()]
    resource = manifest(model={"source": "hf://org/repo"}, engine={"type": "vllm", "env": env})
    (repository.folder / "m.yaml").write_text(yaml.safe_dump(resource))
    environment = {"PATH": f"{repository.folder}:{os.environ['PATH']}", "TEST_PYTHON": sys.executable}
    return cairn("up", repository.folder / "m.yaml", environment=environment)


@pytest.mark.slow
def test_every_vllm_worker_gets_one_commit_even_after_a_restart(repository):
    repository.push(OLD, ["model.safetensors"])
    (starts := repository.folder / "starts").touch()
    with vllm_up(repository) as up:
        eventually(lambda: sum("GET /" in log.read_text() for log in up.folder.glob("state/*/*decode*.log")) == 2)
        repository.push(NEW, ["model.safetensors"])
        up.child("http.server").kill()
        eventually(lambda: len(starts.read_text().splitlines()) == 3)
    assert starts.read_text().count(f"--revision={OLD} ") == 3


@pytest.mark.slow
def test_vllm_is_not_started_offline_on_some_of_the_shards(repository):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", shards, strict=True))})}
    repository.push(OLD, [*index, *shards], index)
    fetch = "import huggingface_hub, sys; [huggingface_hub.hf_hub_download('org/repo', name) for name in sys.argv[1:]]"
    repository.python("-c", fetch, *index, shards[0])
    with vllm_up(repository, HF_HUB_OFFLINE="1") as up:
        assert up.process.wait(60) == 1
        assert f"{shards[1]} has not been downloaded" in up.output
    repository.python("-c", fetch, shards[1])
    pinned = repository.python("-m", "cairn_worker.weights.pin", "--source=hf://org/repo", offline=True)
    assert pinned.stdout.strip() == OLD
