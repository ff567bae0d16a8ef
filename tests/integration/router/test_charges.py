"""What a team is charged, as its quota's bucket in Redis shows."""

import base64
import select
import socket
import time
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
import requests

from cairn_router.protocol.validation import MAX_BODY_BYTES
from cairn_router.scheduling.body_budget import BASE_BYTES, BYTES_PER_WORKER
from tests.rigs.agent import sdk, words
from tests.rigs.projector import image, projector
from tests.rigs.services import cairn_up, eventually, key_of, manifest, team

pytestmark = pytest.mark.slow

PER_MINUTE = 6
ENDLESS = {"model": "scripted", "messages": [{"role": "user", "content": "Go"}], "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def up():
    teams = [
        *team("choices", key_of("choices"), requestsPerMinute=10),
        *team("outputs", key_of("outputs"), outputTokensPerMinute=PER_MINUTE),
        *team("images", key_of("images"), uncachedInputTokensPerMinute=PER_MINUTE),
        *team("reasoning", key_of("reasoning"), uncachedInputTokensPerMinute=PER_MINUTE),
        *team("both", key_of("both"), uncachedInputTokensPerMinute=PER_MINUTE),
        *team("refused", key_of("refused"), uncachedInputTokensPerMinute=PER_MINUTE),
        *team("early", key_of("early"), uncachedInputTokensPerMinute=PER_MINUTE),
        *team("bodies", key_of("bodies")),
        *team("bystander", key_of("bystander")),
        *team("cut", key_of("cut"), outputTokensPerMinute=PER_MINUTE),
    ]
    with cairn_up(manifest(model={"projector": projector().name}, decode={"replicas": 1}), *teams) as running:
        yield running


def charged(up, name):
    [full_at] = eventually(lambda: up.redis().hvals(f"cairn:v1:quota:{name}"))
    return round((float(full_at) - time.time()) * PER_MINUTE / 60)


def ask(up, name, **fields):
    request = {"model": "scripted", "messages": [{"role": "user", "content": words(5)}], "max_tokens": 1} | fields
    return sdk(up.url, key_of(name)).chat.completions.create(**request)


def tool_step(content, reasoning_words):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    return [
        {"role": "user", "content": content},
        {"role": "assistant", "reasoning_content": words(reasoning_words), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
    ]


def test_each_choice_counts_as_a_request(up):
    with pytest.raises(openai.BadRequestError, match=r"11 replies \(`n`.*requestsPerMinute, of 10"):
        ask(up, "choices", n=11)
    for _ in range(2):
        assert len(ask(up, "choices", n=4).choices) == 4
    with pytest.raises(openai.RateLimitError):
        ask(up, "choices", n=4)


def test_the_output_of_every_choice_is_charged(up):
    ask(up, "outputs", n=4, max_tokens=50, extra_body={"ignore_eos": True})
    assert 150 < charged(up, "outputs") <= 200


def test_an_image_of_a_request_that_is_left_is_not_charged_as_its_base64(up):
    kind, _, data = image(10)["image_url"]["url"].partition(",")
    padded = base64.b64encode(base64.b64decode(data) + bytes(750_000)).decode()
    large = {"type": "image_url", "image_url": {"url": f"{kind},{padded}"}}
    request = ENDLESS | {"messages": [{"role": "user", "content": [large]}]}
    with requests.post(
        f"{up.url}/v1/chat/completions", json=request, headers={"x-api-key": key_of("images")}, stream=True
    ) as stream:
        assert stream.ok
    assert 100 < charged(up, "images") < 2000


@pytest.mark.parametrize("name", ["reasoning", "both"])
def test_reasoning_in_a_request_that_is_left_is_charged(up, name):
    messages = tool_step([image(10)] if name == "both" else "Go", 3000)
    post = partial(requests.post, f"{up.url}/v1/chat/completions", headers={"x-api-key": key_of(name)})
    with post(json=ENDLESS | {"messages": messages}, stream=True) as stream:
        assert stream.ok
    assert charged(up, name) >= 3000


def test_so_is_that_of_one_that_is_left_before_its_worker_has_told_its_count(up):
    messages = tool_step("Go", 15_000)
    post = partial(requests.post, f"{up.url}/v1/chat/completions", headers={"x-api-key": key_of("early")})
    worker = up.child("cairn_worker")
    worker.suspend()  # The prefill itself may end before any timeout.
    try:
        with pytest.raises(requests.Timeout):
            post(json=ENDLESS | {"messages": messages}, timeout=1)
        time.sleep(0.5)  # For the router to see that the client has left.
    finally:
        worker.resume()
    assert charged(up, "early") >= 15_000


def test_a_prompt_is_charged_if_it_was_computed_before_its_request_was_refused(up):
    with pytest.raises(openai.BadRequestError, match="context"):
        ask(up, "refused", messages=[{"role": "user", "content": words(40_000)}])
    with pytest.raises(openai.BadRequestError, match="grammar"):
        ask(up, "refused", messages=[{"role": "user", "content": words(1000)}], extra_body={"grammar": "nonsense"})
    assert 500 < charged(up, "refused") < 2000


def test_a_team_that_fills_its_budget_of_bodies_is_refused_alone_and_until_they_end(up):
    block, address = b" " * (MAX_BODY_BYTES - 2**20), urlsplit(up.url)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nx-api-key: {key_of('bodies')}\r\n"
    head += f"content-length: {MAX_BODY_BYTES}\r\n\r\n"
    with ExitStack() as stack:
        uploads = []
        for _ in range((BASE_BYTES + BYTES_PER_WORKER) // len(block) + 1):
            uploads.append(stack.enter_context(socket.create_connection((address.hostname, address.port))))
            uploads[-1].sendall(head.encode() + block)
        [refused], _, _ = select.select(uploads, [], [], 20)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert ask(up, "bystander").choices
    assert ask(up, "bodies").choices


def test_an_answer_counts_until_its_client_has_read_it(up):
    body = {
        "model": "scripted",
        "input": "a",
        "max_output_tokens": 1,
        "store": False,
        "metadata": {"x": "a" * 30_000_000},
    }
    with ExitStack() as stack:
        post = partial(requests.post, f"{up.url}/v1/responses", headers={"x-api-key": key_of("bodies")})
        assert [stack.enter_context(post(json=body, stream=True)).status_code for _ in range(4)] == [200, 200, 200, 429]
    eventually(lambda: post(json=body).ok)


def test_so_do_a_streams_first_events_which_repeat_the_requests_settings(up):
    body = {"model": "scripted", "input": "a", "stream": True, "store": False, "metadata": {"x": "a" * 30_000_000}}
    with ExitStack() as stack:
        post = partial(requests.post, f"{up.url}/v1/responses", headers={"x-api-key": key_of("bodies")})
        assert [stack.enter_context(post(json=body, stream=True)).status_code for _ in range(3)] == [200, 200, 429]
    eventually(lambda: post(json=body | {"max_output_tokens": 1}).ok)


def test_a_body_counts_as_what_it_takes_when_parsed(up):
    body = ENDLESS | {"pad": [{"": {}}] * 270_000}  # 3 MB as text, and 80 MB as objects.
    with ExitStack() as stack:
        post = partial(requests.post, f"{up.url}/v1/chat/completions", headers={"x-api-key": key_of("bodies")})
        responses = [stack.enter_context(post(json=body, stream=True)) for _ in range(3)]
        assert [response.status_code for response in responses] == [200, 200, 429]
        assert "of requests under way" in responses[-1].text


def test_the_tokens_of_a_stream_that_its_worker_cut_are_charged_and_recorded(up):
    headers, not_continued = {"x-api-key": key_of("cut")}, ENDLESS | {"logprobs": True, "top_logprobs": 1}
    with requests.post(f"{up.url}/v1/chat/completions", json=not_continued, headers=headers, stream=True) as stream:
        lines = filter(None, stream.iter_lines())
        chunks = len([next(lines) for _ in range(50)])
        up.child("cairn_worker").kill()
        *rest, last = lines
    assert b'"error"' in last
    record = requests.get(f"{up.url}/admin/requests/{stream.headers['x-request-id']}", headers=headers).json()
    assert chunks + len(rest) <= record["completion_tokens"] < 2 * (chunks + len(rest))
    assert charged(up, "cut") == pytest.approx(record["completion_tokens"], abs=1)
