"""Weights and adapters from a real S3 server."""

import pytest

from cairn_engines.weights import Weights
from cairn_worker.weights.download import download
from cairn_worker.weights.sources import SourceError
from tests.rigs.agent import Agent
from tests.rigs.kube import resource
from tests.rigs.s3 import s3_server
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import cairn_up, manifest


@pytest.fixture(scope="module")
def server():
    with s3_server() as started:
        yield started


@pytest.fixture
def put(server, monkeypatch):
    variables, client = server
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def put(prefix, files):
        for name, text in files.items():
            client.put_object(Bucket="models", Key=prefix + name, Body=text.encode())

    return put


def held(folder):
    files = (file for file in folder.rglob("[!.]*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def test_cairn_up_serves_from_a_bucket_with_the_credentials_of_a_secret(server, tmp_path):
    variables, client = server
    client.upload_file(str(scripted_model().path), "models", "scripted/model.gguf")
    model = {"source": "s3://models/scripted", "credentialsSecretRef": {"name": "bucket"}}
    documents = manifest(model=model, decode={"replicas": 1}), resource("Secret", "bucket", stringData=variables)
    with cairn_up(*documents, environment={"XDG_CACHE_HOME": str(tmp_path)}) as up:
        assert Agent(up.url).say().worker == "scripted-decode-0"
        assert "AWS_SECRET_ACCESS_KEY" not in up.child("cairn_worker").environ()


def test_only_the_folder_that_is_named_is_fetched(put, tmp_path):
    wanted = {"config.json": "{}", "model.safetensors": "a", "1_Pooling/config.json": "{}"}
    put("one/", wanted | {".complete": "", "model.onnx": "b"})
    put("one-more/", {"model.safetensors": "c"})
    download(Weights("s3://models/one"), tmp_path)
    assert held(tmp_path) == wanted


def test_a_download_that_was_cut_starts_again_if_the_files_have_changed(put, tmp_path):
    put("two/", {"a.bin": "old", "b.bin": "old"})
    first = download(Weights("s3://models/two/"), tmp_path)
    for name in (".complete", "b.bin"):
        (tmp_path / name).unlink()
    put("two/", changed := {"a.bin": "new", "b.bin": "new"})
    assert (download(Weights("s3://models/two/"), tmp_path) != first, held(tmp_path)) == (True, changed)


def test_an_adapter_comes_without_its_checkpoints(put, tmp_path):
    wanted = {"adapter_config.json": "{}", "adapter_model.safetensors": "a"}
    put("sql/", wanted | {"checkpoint-1/adapter_model.safetensors": "b", "optimizer.pt": "c"})
    download(Weights("s3://models/sql"), tmp_path, adapter=True)
    assert held(tmp_path) == wanted


@pytest.mark.parametrize(
    ("source", "password", "cause"),
    [
        ("s3://models/nothing", None, "holds no files"),
        ("s3://no-bucket/one", None, "NoSuchBucket"),
        ("s3://models/one", "wrong", "SignatureDoesNotMatch"),
    ],
)
def test_a_failure_names_its_cause(put, tmp_path, monkeypatch, source, password, cause):
    if password:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", password)
    with pytest.raises(SourceError, match=cause):
        download(Weights(source), tmp_path)
