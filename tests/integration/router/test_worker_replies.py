"""What a client gets when a worker's reply is odd, refused, endless or only very long."""

import itertools
import json
import re
from collections import deque

import anthropic
import msgspec
import openai
import pytest
import requests

from cairn_engines.wire import Status
from tests.rigs.agent import sdk, words
from tests.rigs.bad_requests import Chat
from tests.rigs.scripted_worker import DONE, JSON, STREAM, choice, event, routed, says_yes, whole
from tests.rigs.services import eventually

ENDING = [event(choice(None, "stop")), DONE]
MEBIBYTE = b"a" * 2**20


@pytest.fixture(scope="module")
def shared():
    with routed(2) as router:
        yield router


@pytest.fixture
def router(shared):
    for worker in shared.scripted:
        worker.bodies.clear()
    yield shared
    assert "Traceback" not in shared.output


def answering(router, status, headers, pieces):
    """`pieces` is a list, or gives one for each request."""
    for worker in router.scripted:
        worker.answer = lambda _: (status, headers, pieces() if callable(pieces) else pieces)


def refusing(router, status, message, headers=None):
    answering(router, status, JSON | (headers or {}), [json.dumps({"object": "error", "message": message}).encode()])


def ask(router, **fields):
    messages = [{"role": "user", "content": words(5)}]
    return sdk(router.url).chat.completions.create(model="scripted", messages=messages, **fields)


def test_event_data_may_be_empty_or_on_several_lines_with_any_line_ending(router):
    spread = b'data: {"choices": [{"index": 0,\r\ndata: "delta": {"content": "Yes"}}]}\r\n\r\n'
    answering(router, 200, STREAM, [b"data:\n\n: a comment\n\n", spread, b"event: ping\r\r", *ENDING])
    assert [chunk.choices[0].delta.content for chunk in ask(router, stream=True)] == ["Yes", None]


def test_an_event_may_be_many_megabytes_long(router):
    answering(router, 200, STREAM, [event(choice("é" * 2**21)), *ENDING])
    assert ask(router).choices[0].message.content == "é" * 2**21


@pytest.mark.parametrize("stream", [True, False])
def test_more_text_than_any_model_writes_is_not_translated(router, stream):
    answering(router, 200, STREAM, [event(choice(MEBIBYTE.decode(), "stop"))] * 8)
    body = {"model": "scripted", "input": "Hello.", "stream": stream}
    assert "over the limit of 8,000,000 characters" in requests.post(f"{router.url}/v1/responses", json=body).text


def test_a_worker_cannot_give_quota_back(router):
    counts = {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 10**9}}
    usage = b"data: %s\n\n" % json.dumps({"choices": [], "usage": counts}).encode()
    answering(router, 200, STREAM, [ENDING[0], usage, DONE])
    response = requests.post(router.url + Chat.path, Chat("scripted").body())
    record = requests.get(f"{router.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert (response.status_code, record["waited_tokens"]) == (200, 0)


@pytest.mark.parametrize("field", ["model", "revision", "boot", "run"])
def test_a_workers_status_has_no_long_text(field):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"model": "m", field: "a" * 2000}, Status)


def test_done_with_no_finish_reason_is_a_failure(router):
    answering(router, 200, STREAM, [event(choice("Ye")), DONE])
    with pytest.raises(openai.APIError, match="in the middle of the reply"):
        list(ask(router, stream=True))
    with pytest.raises(openai.InternalServerError, match="in the middle of the reply"):
        ask(router)


@pytest.mark.parametrize(
    "chunks",
    [
        [[choice("a", "stop")], [choice("b", index=1)], [choice("c", "stop", 1)]],
        [[choice("a")], [choice("b", "stop"), choice("c", index=1)], [choice("d", index=1)], [choice("e", "stop", 1)]],
    ],
)
def test_with_two_choices_no_chunk_overtakes_another(router, chunks):
    answering(router, 200, STREAM, [*(event(*choices) for choices in chunks), DONE])
    texts = [one.delta.content for chunk in ask(router, stream=True, n=2) for one in chunk.choices]
    assert texts == [one["delta"]["content"] for choices in chunks for one in choices]


def test_a_real_engines_choices_come_in_order(endpoint):
    assert [one.index for one in ask(endpoint, n=2, max_tokens=3).choices] == [0, 1]
    ends = [one.index for chunk in ask(endpoint, n=2, max_tokens=3, stream=True) for one in chunk.choices]
    assert set(ends) == {0, 1}


def test_a_workers_429_stays_one_and_is_no_strike(router):
    refusing(router, 429, "The queue is full.", {"retry-after": "7"})
    with pytest.raises(openai.RateLimitError, match="The queue is full") as caught:
        ask(router)
    assert (caught.value.response.headers["retry-after"], caught.value.type) == ("7", "rate_limit_error")
    with pytest.raises(anthropic.RateLimitError):
        anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0).messages.create(
            model="scripted", messages=[{"role": "user", "content": "Hi"}], max_tokens=1
        )

    busy, free = router.scripted
    free.answer = says_yes
    busy.bodies.clear()
    while len(busy.bodies) < 5:
        assert ask(router).choices[0].message.content == "Yes."
        assert all(worker["ready"] for worker in router.workers() if busy.url == worker["url"])


def test_a_prompt_that_sglang_finds_too_long_makes_the_client_compact(router):
    refusing(router, 400, "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).")
    with pytest.raises(openai.BadRequestError) as caught:
        ask(router)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("status", [400, 500])
def test_an_engines_error_shows_none_of_its_files(router, status):
    trace = 'Traceback (most recent call last):\n  File "/opt/engine/serving.py", line 7, in run\n    load()\n'
    refusing(router, status, trace + "ValueError: no such stop word in /models/acme/config.json")
    with pytest.raises(openai.APIStatusError, match="no such stop word") as caught:
        ask(router)
    assert not any(word in caught.value.message for word in ("/opt", "/models", "Traceback", "load()"))


def test_log_probabilities_reach_the_client_however_the_worker_sends_them(router):
    entry = {"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": []}
    answering(router, 200, JSON, [whole("aa", logprobs={"content": [entry] * 2})])
    assert ask(router, logprobs=True).choices[0].logprobs.to_dict() == {"content": [entry] * 2}
    answering(router, 200, STREAM, [*[event(choice("a", logprobs={"content": [entry]}))] * 2, *ENDING])
    assert ask(router, logprobs=True).choices[0].logprobs.to_dict() == {"content": [entry] * 2}
    assert next(iter(ask(router, logprobs=True, stream=True))).choices[0].logprobs.to_dict() == {"content": [entry]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "headers", "opening", "piece", "cause"),
    [
        (200, JSON, b'{"a": "', MEBIBYTE, "Its answer is over the limit"),
        (500, JSON, b'{"a": "', MEBIBYTE, "too long to pass on"),
        (200, STREAM, b"data: ", MEBIBYTE, "An event of its stream is over the limit"),
        (200, STREAM, b"", event(choice(MEBIBYTE.decode())), "limit of 16,000,000 characters"),
        (200, STREAM, b"", b'data: {"choices": [], "x": "%s"}\n\n' % MEBIBYTE, "limit of 256 MiB"),
    ],
    ids=["whole", "error", "event", "text", "stream"],
)
def test_an_endless_reply_is_cut_off(status, headers, opening, piece, cause):
    with routed() as router:
        answering(router, status, headers, lambda: itertools.chain([opening], itertools.repeat(piece, 300)))
        with pytest.raises(openai.InternalServerError, match=cause):
            ask(router)


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "mebibytes", "status"), [(True, 300, 200), (False, 100, 200), (False, 300, 400)])
def test_log_probabilities_may_make_a_reply_very_long(router, stream, mebibytes, status):
    piece = event(choice("a", logprobs={"content": [{"token": MEBIBYTE.decode()}]}))
    answering(router, 200, STREAM, [*[piece] * mebibytes, *ENDING])
    body = Chat("scripted").body(stream=stream, logprobs=True)
    with requests.post(router.url + Chat.path, body, stream=True) as response:
        size = sum(map(len, response.iter_content(2**20)))
    assert (response.status_code, size > mebibytes * 2**20) == (status, status == 200)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_is_huge_only_once_parsed_is_cut_off(stream):
    many = b"[" + b"{}," * 500_000 + b"{}]"
    pieces = [b'data: {"choices": [{"index": 0, "delta": {"x": %s}}]}\n\n' % many] * 20
    whole = [b'{"choices": [], "x": [', b",".join([many] * 20), b"]}"]
    with routed() as router:
        answering(router, 200, STREAM if stream else {"content-type": "application/json"}, pieces if stream else whole)
        body = Chat("scripted").body(logprobs=not stream)
        assert re.search("is over .* MiB", requests.post(router.url + Chat.path, body).text)


def test_a_reference_to_a_lost_reply_is_reported(router):
    history = [{"role": "user", "content": "Hello."}, {"id": "msg_1f_0"}, {"role": "user", "content": "Go on."}]
    response = requests.post(f"{router.url}/v1/responses", json={"model": "scripted", "input": history})
    record = requests.get(f"{router.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert (response.headers["x-cairn-reasoning-lost"], record["lost_messages"]) == ("1", 1)


def test_a_reference_finds_a_reply_only_under_its_salt(router):
    def respond(items, salt):
        body = {"model": "scripted", "input": items, "cache_salt": salt}
        return requests.post(f"{router.url}/v1/responses", json=body)

    for worker in router.scripted:
        worker.answer = says_yes
    question = {"role": "user", "content": "Hello."}
    history = [question, {"id": respond([question], "mine").json()["output"][0]["id"]}, question]
    lost = [respond(history, salt).headers.get("x-cairn-reasoning-lost") for salt in ("mine", "other", None)]
    assert lost == [None, "1", "1"]


def test_too_many_references_are_refused(router):
    references = [{"id": f"msg_{number:x}_0"} for number in range(2001)]
    response = requests.post(f"{router.url}/v1/responses", json={"model": "scripted", "input": references})
    assert (response.status_code, "more than 2,000 replies" in response.text) == (400, True)


def test_a_worker_cannot_spend_a_month_of_quota_with_one_count():
    with routed() as router:
        counts = {"prompt_tokens": 10, "completion_tokens": 2**31 - 1}
        usage = b"data: %s\n\n" % json.dumps({"choices": [], "usage": counts}).encode()
        answering(router, 200, STREAM, [ENDING[0], usage, *ENDING[1:]])
        ask(router)
        [row] = eventually(lambda: requests.get(f"{router.url}/admin/usage").json())
        assert row["output_tokens"] == 2**23


@pytest.mark.parametrize("count", [1.5, -1, 10**400, "7"])
def test_a_count_that_is_none_fails_its_request_and_spoils_no_list_or_metric(count):
    with routed() as router:
        usage = b"data: %s\n\n" % json.dumps({"choices": [], "usage": {"prompt_tokens": count}}).encode()
        answering(router, 200, STREAM, [ENDING[0], usage, *ENDING[1:]])
        with pytest.raises(openai.InternalServerError):
            ask(router)
        assert [requests.get(router.url + path).status_code for path in ("/admin/requests", "/metrics")] == [200, 200]
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"model": "m", "waiting": count}, Status)


@pytest.mark.slow
def test_log_probabilities_that_grow_when_encoded_hide_no_text_from_the_limit():
    numbers = b",".join([b"1e15"] * 80_000)
    piece = b'data: {"x": "%s", "choices": [{"delta": {}, "logprobs": [%s]}]}\n\n' % (MEBIBYTE, numbers)
    with routed() as router:
        answering(router, 200, STREAM, [*[piece] * 300, *ENDING])
        with requests.post(router.url + Chat.path, Chat("scripted").body(stream=True), stream=True) as response:
            assert b"over the limit of 256 MiB" in b"".join(deque(response.iter_content(2**20), 3))


def test_the_arguments_of_all_of_a_replys_calls_share_one_bound(router):
    function = {"name": "read", "arguments": json.dumps({"a": [[]] * 250_000})}
    calls = [{"index": index, "id": str(index), "type": "function", "function": function} for index in range(3)]
    chunk = {"choices": [{"index": 0, "delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}]}
    answering(router, 200, STREAM, [b"data: %s\n\n" % json.dumps(chunk).encode(), DONE])
    with pytest.raises(openai.APIError, match="arguments is too large"):
        ask(router)


def test_a_raw_completion_that_is_cut_is_counted_by_its_text_however_few_its_chunks(router):
    answering(router, 200, STREAM, [b'data: {"choices": [{"index": 0, "text": "%s"}]}\n\n' % (b"word" * 1000)])
    response = requests.post(f"{router.url}/v1/completions", json={"model": "scripted", "prompt": "a", "stream": True})
    record = requests.get(f"{router.url}/admin/requests/{response.headers['x-request-id']}").json()
    assert record["completion_tokens"] == pytest.approx(1000, abs=20)


def test_a_reply_with_more_choices_than_any_request_asks_for_is_a_failure(router):
    choices = [{"index": index, "finish_reason": "stop"} for index in range(1025)]
    answering(router, 200, STREAM, [b"data: %s\n\n" % json.dumps({"choices": choices}).encode(), DONE])
    with pytest.raises(openai.APIError, match="more choices than"):
        ask(router)


def test_so_is_an_unstreamed_one_with_more_than_its_request_asked_for(router):
    answering(router, 200, JSON, [json.dumps({"choices": [{"message": {}}] * 3}).encode()])
    with pytest.raises(openai.APIError, match="more choices than"):
        ask(router, n=2)


def test_a_prompt_whose_answer_is_too_large_is_billed(router):
    def billed():
        return sum(row["computed_tokens"] for row in requests.get(f"{router.url}/admin/usage").json())

    answering(router, 200, JSON, [b'{"choices": [], "x": [%b0]}' % (b"0," * 1_300_000)])
    before, body = billed(), {"model": "scripted", "prompt": words(1000)}
    assert "1,200,000 keys and values" in requests.post(f"{router.url}/v1/completions", json=body).text
    eventually(lambda: billed() - before > 500)


@pytest.mark.parametrize(("n", "cached_tokens"), [(1, 15), (2, 0)])
def test_a_new_prompt_is_not_cached_because_one_of_its_choices_found_it_so(router, n, cached_tokens):
    usage = {"prompt_tokens": 16, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 15}}
    answering(router, 200, JSON, [json.dumps(json.loads(whole()) | {"usage": usage}).encode()])
    assert (
        ask(router, n=n, extra_body={"cache_salt": words(3)}).usage.prompt_tokens_details.cached_tokens == cached_tokens
    )


@pytest.mark.slow
def test_what_is_held_back_after_the_last_choice_counts_beside_the_reply():
    pieces = (b'data: {"choices": [], "x%d": "%s"}\n\n' % (number, MEBIBYTE) for number in range(150))
    with routed() as router:
        answering(router, 200, STREAM, lambda: itertools.chain(ENDING[:1], pieces, [DONE]))
        response = requests.post(router.url + Chat.path, Chat("scripted").body(stream=True))
        assert b"over the limit of 256 MiB" in response.content[-1000:]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("index", [2**61 - 1, -(2**61 - 1), "0"])
def test_a_calls_index_is_a_small_number(router, path, index):
    chunk = {"choices": [{"delta": {"tool_calls": [{"index": index, "function": {"name": "read"}}]}}]}
    answering(router, 200, STREAM, [b"data: %s\n\n" % json.dumps(chunk).encode(), *ENDING])
    response = requests.post(router.url + path, Chat("scripted").body(stream=True, max_tokens=9))
    assert "an `index` is not a number from -1 to 65,536" in response.text


@pytest.mark.parametrize(
    ("path", "end"), [("/v1/chat/completions", "[DONE]"), ("/v1/messages", "message_stop")], ids=["chat", "messages"]
)
def test_a_reply_outlives_what_sglang_makes_of_a_stray_closing_tag(router, path, end):
    chunk = {"choices": [{"delta": {"tool_calls": [{"index": -1, "function": {"name": None, "arguments": "{}"}}]}}]}
    answering(router, 200, STREAM, [b"data: %s\n\n" % json.dumps(chunk).encode(), *ENDING])
    response = requests.post(router.url + path, Chat("scripted").body(stream=True, max_tokens=9))
    assert (end in response.text, '"error"' in response.text) == (True, False), response.text
