"""A real embedding model and a real reranker, for each engine, and what any engine must answer with them.

python -m tests.rigs.encoders    # fetches them
"""

import json
import math

import gguf
import huggingface_hub
import pytest
import requests
import safetensors.numpy

from cairn_worker.weights.convert import finish
from tests.rigs.agent import sdk
from tests.rigs.services import manifest
from tests.rigs.templates import CACHE

_REPOSITORIES = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt", "model.safetensors")
_POOLING_FILES = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}

TEXTS = [
    "The parser rejects a trailing comma.",
    "A comma at the end makes parsing fail.",
    "Bake the bread for an hour.",
]
QUERY = "How long does bread take to bake?"


def folder_of(task):
    """Once it is there, it needs no network, as inside the test cluster."""
    folder = CACHE / "encoders" / task
    for name in (*_FILES, *_POOLING_FILES * (task == "embed")):
        if not (folder / name).exists():
            huggingface_hub.hf_hub_download(_REPOSITORIES[task], name, local_dir=folder)
    return folder


def gguf_of(task):
    if not (path := CACHE / "encoders" / f"{task}.gguf").exists():
        _write_bert(folder_of(task), task, partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def _write_bert(folder, task, path):
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN if task == "embed" else gguf.PoolingType.RANK)
    writer.add_token_type_count(config["type_vocab_size"])

    pieces = (folder / "vocab.txt").read_text().split("\n")[: config["vocab_size"]]
    special = [len(piece) > 2 and piece[0] + piece[-1] == "[]" for piece in pieces]
    # WordPiece marks the pieces inside a word, and llama.cpp those that start one.
    spelled = (piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([a if is_special else b for a, b, is_special in zip(pieces, spelled, special, strict=True)])
    writer.add_token_types([gguf.TokenType.CONTROL if one else gguf.TokenType.NORMAL for one in special])
    writer.add_eos_token_id(pieces.index("[SEP]"))
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(task == "embed")  # It would stand twice between a query and its document.

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        stem, _, kind = name.removeprefix("bert.").rpartition(".")
        if kind != "position_ids" and (task == "rerank" or stem not in _HEAD):
            writer.add_tensor(f"{_HEAD.get(stem) or names.get_name(stem)}.{kind}", tensor)
    finish(writer)


def encoder_manifest(task, engine=None, replicas=1):
    """Named after its task. With no engine, for llama.cpp."""
    model = {"source": f"file://{folder_of(task) if engine else gguf_of(task)}", "task": task, "contextLength": 256}
    return manifest(task, model=model, engine=engine or {"type": "llamacpp"}, decode={"replicas": replicas})


def rerank(url, key="none", **fields):
    body = {"model": "rerank", "query": QUERY, "documents": TEXTS} | fields
    return requests.post(f"{url}/v1/rerank", json=body, headers={"authorization": f"Bearer {key}"})


def assert_embeds(url, key="none"):
    reply = sdk(url, key).embeddings.create(model="embed", input=[*TEXTS, "This is an example sentence"])
    one, alike, unlike, example = (item.embedding for item in reply.data)
    assert (reply.model, len(one), reply.usage.prompt_tokens) == ("embed", 384, 41)
    assert math.dist(one, alike) < 0.9 < 1.3 < math.dist(one, unlike)
    # As sentence-transformers computes it.
    assert example[:4] == pytest.approx([0.0677, 0.0635, 0.0487, 0.0793], abs=0.003)


def assert_reranks(url, key="none"):
    response = rerank(url, key)
    assert response.ok, response.text
    best, second, _ = response.json()["results"]
    assert (best["index"], best["document"]) == (2, {"text": TEXTS[2]})
    assert best["relevance_score"] > second["relevance_score"]
    assert response.json()["usage"]["prompt_tokens"] == 64


def assert_refuses_a_long_text(url, key="none"):
    body, headers = {"model": "embed", "input": "word " * 1000}, {"authorization": f"Bearer {key}"}
    response = requests.post(f"{url}/v1/embeddings", json=body, headers=headers)
    assert response.status_code == 400, response.text


if __name__ == "__main__":
    print(*map(gguf_of, _REPOSITORIES))
