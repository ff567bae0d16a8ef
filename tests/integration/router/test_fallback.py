"""A model with no worker, and the one that it names as its fallback."""

import anthropic
import openai
import pytest
import requests

from tests.rigs.agent import sdk
from tests.rigs.services import cairn_up, key_of, manifest, team

BOTH, ONLY_LARGE = key_of("both"), key_of("only-large")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def up():
    models = (
        manifest("large", model={"fallback": "small"}, reasoning={"restore": False}, decode={"replicas": 0}),
        manifest("small", model={"fallback": "other"}, decode={"replicas": 1}),
        manifest("other", decode={"replicas": 1}),
        manifest("huge", model={"fallback": "large"}, decode={"replicas": 0}),
    )
    with cairn_up(*models, *team("both", BOTH), *team("only-large", ONLY_LARGE, models=["large"])) as started:
        yield started


def ask(up, model, key=BOTH):
    return sdk(up.url, key).chat.completions.with_raw_response.create(model=model, messages=HELLO, max_tokens=2)


def test_every_dialect_names_the_model_that_answered(up):
    messages = anthropic.Anthropic(base_url=up.url, api_key=BOTH).messages
    assert messages.create(model="large", messages=HELLO, max_tokens=2).model == "small"
    assert sdk(up.url, BOTH).responses.create(model="large", input="Hello", max_output_tokens=2).model == "small"
    raw = ask(up, "large")
    assert (raw.parse().model, raw.headers["x-cairn-fallback"]) == ("small", "small")
    record = requests.get(f"{up.url}/admin/requests/{raw.headers['x-request-id']}", headers={"x-api-key": BOTH}).json()
    assert (record["model"], record["fallback_for"]) == ("small", "large")
    assert [key for kind in ("reply", "response", "history") for key in up.redis().keys(f"cairn:v1:{kind}:*")] == []


def test_a_model_with_a_worker_answers_for_itself(up):
    raw = ask(up, "small")
    assert (raw.parse().model, "x-cairn-fallback" in raw.headers) == ("small", False)


@pytest.mark.parametrize(("model", "key"), [("large", ONLY_LARGE), ("huge", BOTH)], ids=["not granted", "no chains"])
def test_otherwise_it_is_a_503(up, model, key):
    with pytest.raises(openai.InternalServerError, match=f"worker of {model} is ready"):
        ask(up, model, key)
