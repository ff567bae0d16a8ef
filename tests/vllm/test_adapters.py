"""LoRA adapters of the dense model, on a prefill and a decode worker that were started with none."""

import json
from types import SimpleNamespace

import openai
import pytest
import requests

from cairn_engines.wire import bearer
from cairn_store.catalog import Lora
from tests.rigs.agent import FRAME, Agent, sdk, words
from tests.rigs.services import cairn_up, eventually, key_of, team
from tests.rigs.vllm.adapters import RANK, write_adapter
from tests.rigs.vllm.agent import ROUNDING, DenseAgent, cold, distance, from_nothing, probe, waited
from tests.rigs.vllm.servers import STARTUP_S, UNIT, vllm_manifest


@pytest.fixture(scope="module")
def up(tmp_path_factory, vllm_on_path):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["sql", "docs", "broken", "foreign"]):
        write_adapter(folder / name, seed, "decoder" if name == "foreign" else "model")
    (folder / "broken/adapter_model.safetensors").write_bytes(b"cut short")
    resource = vllm_manifest("dense", prefill={"minTokens": 256})
    resource["spec"]["engine"]["args"] = [*resource["spec"]["engine"]["args"], f"--max-lora-rank={RANK}"]  # Quicker.
    resource["spec"]["model"]["adapters"] = [{"name": one.name, "source": f"file://{one}"} for one in folder.iterdir()]
    teams = *team("tuned", key_of("tuned"), models=["sql"]), *team("plain", key_of("plain"), models=["scripted"])
    with cairn_up(resource, *teams, flags=["--no-auth"], ready=False) as started:
        yield started.wait_for("/readyz", STARTUP_S)


def asking(up, model, messages):
    agent = Agent(up.url, model=model)
    agent.messages = messages
    return agent


def test_each_adapter_answers_as_itself_and_shares_no_cache(up):
    messages = [{"role": "user", "content": words(20)}]
    agents = [asking(up, model, messages) for model in ("scripted", "sql", "docs")]
    base, sql, docs = responses = list(map(probe, agents))
    assert [one.json()["model"] for one in responses] == ["scripted", "sql", "docs"]
    assert [one.json()["usage"]["prompt_tokens"] - waited(one) for one in responses] == [0, 0, 0]
    assert min(distance(base, sql), distance(base, docs), distance(sql, docs)) > 0.1
    assert "x-cairn-prefill-worker" in sql.headers
    assert distance(sql, cold(agents[1])) < ROUNDING


def test_a_conversation_with_an_adapter_keeps_its_cache(up):
    agent = DenseAgent(up.url, words(10), model="sql")
    agent.say(call=True)
    agent.give_result(20, call=True)
    agent.messages.append({"role": "tool", "tool_call_id": "1", "content": words(20)})
    response = probe(agent)
    assert waited(response) <= 20 + FRAME + UNIT
    # A cold turn is tokenised afresh, where this one kept the tokens that the grammar picked.
    [url] = [worker["url"] for worker in up.workers() if worker["role"] == "decode"]
    [entry] = json.loads(up.redis().get("cairn:v1:catalog"))["deployments"]
    [name] = [Lora(**one).id for one in entry["adapters"] if one["name"] == "sql"]

    def post(path, body):
        return requests.post(url + path, json=body | {"model": name}, headers=bearer(up.worker_token))

    assert distance(response, from_nothing(SimpleNamespace(post=post), agent, response)) < ROUNDING


@pytest.mark.parametrize("name", ["broken", "foreign"])
def test_one_that_cannot_be_loaded_is_an_error(up, name):
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match=f"The adapter {name} cannot be loaded"):
            sdk(up.url).completions.create(model=name, prompt="Hello", max_tokens=1)
    eventually(lambda: any(name in worker.get("note", "") for worker in up.workers()))
    assert all(worker["ready"] for worker in up.workers())


def test_a_team_is_granted_each_name_by_itself(up):
    for name, granted, other in (("tuned", "sql", "scripted"), ("plain", "scripted", "sql")):
        client = sdk(up.url, key_of(name))
        assert [model.id for model in client.models.list()] == [granted]
        chunks = client.completions.create(model=granted, prompt="Hello", max_tokens=2, stream=True)
        assert {chunk.model for chunk in chunks} == {granted}
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model=other, prompt="Hello", max_tokens=1)
        usage = requests.get(f"{up.url}/admin/usage", headers={"x-api-key": key_of(name)}).json()
        assert [row["model"] for row in usage] == [granted]
