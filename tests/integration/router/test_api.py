"""The routes, through the official SDK, over Cairn's workers and over stock llama.cpp."""

import json

import openai
import pytest
import requests

from cairn_bench.workload import READ_TOOL
from tests.rigs.agent import Agent, sdk, steering, words

HELLO = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}


def test_a_tool_call_with_reasoning_is_the_same_streamed_or_not(endpoint):
    chat, request = sdk(endpoint.url).chat.completions, HELLO | steering(call=True)
    whole = chat.create(**request, tools=[READ_TOOL])
    strict_tool = {"type": "function", "function": READ_TOOL["function"] | {"strict": True}}
    with chat.stream(**request, tools=[strict_tool]) as stream:
        streamed = stream.get_final_completion()

    assert (whole.object, whole.model, whole.usage.completion_tokens) == ("chat.completion", "scripted", 206)
    for choice in (whole.choices[0], streamed.choices[0]):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "read")
        assert json.loads(call.function.arguments) == {"path": "notes"}
        assert len(choice.message.reasoning_content.split()) == 201


def test_a_whole_reply_equals_the_engines_own(route, stock):
    request = HELLO | steering(call=False)
    ours, theirs = (requests.post(f"{url}/v1/chat/completions", json=request).json() for url in (route.url, stock[0]))
    assert ours["choices"] == theirs["choices"]
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_usage_only_when_asked(endpoint, include_usage):
    options = {"stream": True, "stream_options": {"include_usage": include_usage}, "max_tokens": 3}
    response = requests.post(f"{endpoint.url}/v1/chat/completions", json=HELLO | options)
    *chunks, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    assert ["usage" in json.loads(chunk) for chunk in chunks] == [False] * (len(chunks) - 1) + [include_usage]
    assert response.headers["content-type"] == "text/event-stream"
    assert response.headers["x-cairn-worker"] in {worker["name"] for worker in endpoint.workers()}
    assert response.headers["x-request-id"]


def test_completions_stream_or_not_and_resume(endpoint):
    completions, prompt = sdk(endpoint.url).completions, words(600) + "\n"
    whole = completions.create(model="scripted", prompt=prompt, max_tokens=5)
    chunks = completions.create(model="scripted", prompt=prompt, max_tokens=5, stream=True)
    assert (whole.object, whole.choices[0].finish_reason) == ("text_completion", "length")
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text != ""
    longer = completions.create(model="scripted", prompt=prompt + whole.choices[0].text + " the", max_tokens=1)
    assert longer.usage.prompt_tokens_details.cached_tokens >= 600


@pytest.mark.parametrize(("prompt", "choices"), [([100, 200, 300], 1), ([100], 1), (["a", "b"], 2)])
def test_other_shapes_of_prompt(endpoint, prompt, choices):
    reply = sdk(endpoint.url).completions.create(
        model="scripted", prompt=prompt, max_tokens=2, extra_body={"messages": None}
    )
    assert [choice.index for choice in reply.choices] == list(range(choices))


def test_several_choices(endpoint):
    reply = sdk(endpoint.url).chat.completions.create(**HELLO, n=3, max_tokens=3)
    assert [choice.message.reasoning_content for choice in reply.choices] == ["Let their which"] * 3


def test_reasoning_is_accepted_under_either_name(endpoint):
    agent = Agent(endpoint.url)
    agent.say(call=True)
    agent.messages[-1]["reasoning"] = agent.messages[-1].pop("reasoning_content")
    step = agent.give_result(100)
    assert step.waited < 130
    assert step.prompt_tokens > 300 + 40 + 200 + 100 + 250


def test_leading_system_and_developer_messages_are_all_rendered(endpoint):
    head = [{"role": "system", "content": words(100)}, {"role": "developer", "content": words(100)}]
    reply = sdk(endpoint.url).chat.completions.create(model="scripted", messages=head + HELLO["messages"], max_tokens=1)
    assert reply.usage.prompt_tokens > 200


def test_half_a_surrogate_pair_is_served(endpoint):
    body = HELLO | {"messages": [{"role": "user", "content": "cut \ud83d"}], "max_tokens": 1}
    assert requests.post(f"{endpoint.url}/v1/chat/completions", json=body).status_code == 200


def test_models_and_aliases(up):
    client = sdk(up.url)
    assert [model.id for model in client.models.list()] == ["scripted", "default"]
    assert client.models.retrieve("default").id == "default"
    assert client.chat.completions.create(**HELLO | {"model": "default"}, max_tokens=1).model == "scripted"


def test_the_list_of_workers(up_with_prefill):
    workers = up_with_prefill.workers()
    assert [(w["name"], w["role"]) for w in workers] == [
        ("scripted-prefill-0", "prefill"),
        ("scripted-decode-0", "decode"),
        ("scripted-decode-1", "decode"),
    ]
    assert all(list(w) == ["name", "model", "role", "revision", "state", "url", "ready"] for w in workers)
    assert all((w["model"], w["state"], w["ready"]) == ("scripted", "serving", True) for w in workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "code", "cause"),
    [
        ({"model": "gpt-9"}, 404, "model_not_found", "'gpt-9' is not served for this key. These are: scripted"),
        ({"messages": "hi"}, 400, None, "$.messages"),
        ({"messages": [{"role": "system", "content": "a"}]}, 400, None, "No user query found"),
        ({"messages": [{"role": "user", "content": "the " * 17_000}]}, 400, "context_length_exceeded", "16384"),
        ({"temperature": "hot"}, 400, None, "temperature"),
        ({"tools": [{"type": "function"}]}, 400, None, "function"),
    ],
)
def test_a_bad_request_names_its_cause(endpoint, change, status, code, cause, stream):
    with pytest.raises(openai.APIStatusError) as refusal:
        sdk(endpoint.url).chat.completions.create(**HELLO | change, stream=stream)
    assert (refusal.value.status_code, refusal.value.code) == (status, code)
    assert cause in refusal.value.body["message"]
    assert len(refusal.value.body["message"]) < 300
    assert refusal.value.request_id


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/chat/completions", b"{", 400),
        ("POST", "/v1/completions", b'{"model": "scripted"}', 400),
        ("POST", "/v1/chat/completions", bytes(32 * 2**20 + 1), 413),
        ("GET", "/v1/chat/completions", None, 405),
        ("POST", "/v1/moderations", b"{}", 404),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_other_errors_have_the_same_shape(up, method, path, body, status):
    response = requests.request(method, up.url + path, data=body)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert "Traceback" not in up.output
