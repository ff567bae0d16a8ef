"""Embedding and reranking, with real models on llama.cpp."""

import openai
import pytest
import requests

from tests.rigs.agent import sdk
from tests.rigs.encoders import (
    TEXTS,
    assert_embeds,
    assert_refuses_a_long_text,
    assert_reranks,
    encoder_manifest,
    rerank,
)
from tests.rigs.services import cairn_up, eventually, key_of, manifest, team

SEARCH, THRIFTY = key_of("search"), key_of("thrifty")


@pytest.fixture(scope="module")
def up():
    models = encoder_manifest("embed", replicas=2), encoder_manifest("rerank"), manifest(decode={"replicas": 1})
    teams = *team("search", SEARCH), *team("thrifty", THRIFTY, models=["embed"], uncached_input_tokens_per_minute=100)
    with cairn_up(*models, *teams) as started:
        yield started
        assert "Traceback" not in started.output


def embed(up, key=SEARCH, **fields):
    return sdk(up.url, key).embeddings.create(**{"model": "embed", "input": TEXTS} | fields)


def get(up, path):
    return requests.get(up.url + path, headers={"x-api-key": SEARCH}).json()


def test_the_models_give_their_own_values(up):
    assert_embeds(up.url, SEARCH)
    assert_reranks(up.url, SEARCH)
    assert_refuses_a_long_text(up.url, SEARCH)


def test_many_texts_come_back_in_order_in_either_form(up):
    many = embed(up, input=TEXTS * 50, encoding_format="float")
    few = embed(up)
    assert [item.index for item in many.data] == list(range(150))
    assert many.usage.prompt_tokens == 50 * few.usage.prompt_tokens
    for item in many.data:
        assert item.embedding == pytest.approx(few.data[item.index % 3].embedding, abs=0.001)


def test_the_best_documents_are_found_across_batches(up):
    documents = [{"text": TEXTS[0]}] * 100 + TEXTS
    [best] = rerank(up.url, SEARCH, documents=documents, top_n=1, return_documents=False).json()["results"]
    assert (best["index"], "document" in best) == (102, False)


def test_the_wrong_task_is_a_400_that_names_the_right_route(up):
    with pytest.raises(openai.BadRequestError, match=r"`generate`.* /v1/chat/completions"):
        embed(up, model="scripted")
    with pytest.raises(openai.BadRequestError, match=r"`embed`.* /v1/embeddings"):
        sdk(up.url, SEARCH).responses.create(model="embed", input="Hello")
    response = rerank(up.url, SEARCH, model="embed")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "wrong_task")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": [[1, 2]]}, "not token ids"),
        ({"input": ["a", ""]}, r"\$.input\[1\]"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": ["a" * 2000] * 2001}, "over 4,000,000 characters"),
        ({"dimensions": 64}, "have 384 dimensions"),
        ({"extra_body": {"truncate_prompt_tokens": 8}}, "truncate_prompt_tokens"),
    ],
)
def test_what_would_be_answered_wrongly_is_refused(up, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(up, **fields)


def test_a_request_has_its_record_and_its_usage(up):
    raw = sdk(up.url, SEARCH).embeddings.with_raw_response.create(model="embed", input=TEXTS, user="indexer")
    tokens, record = raw.parse().usage.prompt_tokens, get(up, f"/admin/requests/{raw.headers['x-request-id']}")
    assert (record["status"], record["prompt_tokens"], record["worker"]) == (200, tokens, raw.headers["x-cairn-worker"])
    [row] = eventually(lambda: [row for row in get(up, "/admin/usage?by=model,user") if row["user"] == "indexer"])
    assert (row["model"], row["requests"], row["computed_tokens"], row["output_tokens"]) == ("embed", 1, tokens, 0)


def test_keys_and_quotas_hold(up):
    assert (rerank(up.url).status_code, rerank(up.url, THRIFTY).status_code) == (401, 404)
    embed(up, THRIFTY, input=TEXTS * 10)
    with pytest.raises(openai.RateLimitError, match="uncachedInputTokensPerMinute"):
        embed(up, THRIFTY)


def test_a_killed_worker_costs_no_request(up):
    up.child("--served-name=embed").kill()
    for _ in range(5):
        assert_embeds(up.url, SEARCH)
