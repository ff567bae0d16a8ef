"""Calls to servers on loopback that answer as they are told, and what is made of their errors and events."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines import sse
from cairn_engines.client import Client, ConnectionFailed, ServerError, TooLarge, Unreachable, generating, new_session
from cairn_engines.error_text import presentable, says_too_long
from cairn_engines.pending_calls import is_silence

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


@asynccontextmanager
async def answering(answer):
    async def serve(reader, writer):
        with suppress(ConnectionError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(answer)
            await writer.drain()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, new_session() as session:
        yield Client(session, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "the-token")


@pytest.mark.parametrize(
    "answer",
    [b"", OK, OK + b"content-length: 2\r\n\r\na", CHUNKED + b"1\r\na\r\n", CHUNKED + b"zz\r\n", b"SSH-2.0\r\n"],
)
async def test_an_answer_that_is_cut_or_garbled_is_an_error_that_may_be_logged(answer):
    async with answering(answer) as client:
        with pytest.raises(ConnectionFailed) as caught:
            await client.read("/")
    assert "the-token" not in repr(caught.value)


async def test_a_probe_reads_only_so_much():
    async with answering(OK + b"\r\n" + b"a" * (2**24 + 1)) as client:
        with pytest.raises(TooLarge):
            await client.read("/metrics")


async def test_an_error_keeps_to_its_calls_share_of_a_reply():
    async with answering(b"HTTP/1.1 400 No\r\n\r\n" + b"a" * 1001) as client:
        with pytest.raises(ServerError, match="400, with a message too long"):
            await client.open("/", max_bytes=1000)


async def test_a_redirect_is_not_followed():
    async with answering(b"HTTP/1.1 307 Elsewhere\r\nlocation: /other\r\n\r\n") as client:
        with pytest.raises(ServerError, match="307"):
            await client.read("/")


@pytest.mark.parametrize(
    ("header", "seconds"), [(b"7", 7), (b"0.2", 1), (b"Wed, 21 Oct 2015 07:28:00 GMT", 0), (b"inf", None), (b"?", None)]
)
async def test_retry_after_is_read_in_either_form(header, seconds):
    async with answering(b"HTTP/1.1 429 Busy\r\nretry-after: %b\r\n\r\n" % header) as client:
        with pytest.raises(ServerError) as caught:
            await client.read("/")
    assert caught.value.retry_after_s == seconds


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_refused_connection_is_not_silence(host):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with new_session() as session:
            with pytest.raises(Unreachable, match=f"Cannot connect to {host}") as caught:
                await Client(session, f"http://{host}:{closed.getsockname()[1]}", "").read("/")
    assert not is_silence(caught.value)


class Reads:
    def __init__(self, reads):
        self._reads = reads

    async def blocks(self, _):
        for block in filter(None, self._reads):
            yield block


@given(st.lists(st.sampled_from([b"{}", b'{"a":"data: {}"}', '"é\u2028"'.encode(), sse.DONE]), max_size=5), st.data())
async def test_payloads_are_the_same_however_they_are_framed_and_cut(payloads, data):
    frames = [b"data: %b\n\n", b"data:%b\r\n\r\n", b"data:\n\ndata:  %b \r\r", b": hi\n\nid: 1\ndata:\ndata: %b\n\n"]
    text = b"".join(data.draw(st.sampled_from(frames)) % payload for payload in payloads)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=4)))
    events = sse.Events(Reads([text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]))
    assert await events.peek(2) == payloads[:2]
    assert [payload async for payload in events] == payloads


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("failed to open '/models/acme/w.gguf'", "failed to open '[path]'"),
        ("/build/src/llama-grammar.cpp:88: bad rule", "[path]: bad rule"),
        ("in vllm/entrypoints/serving.py:12, at ~/.cache/x", "in [path], at [path]"),
        ("cannot read file:///data/a.png or /w.safetensors", "cannot read [path] or [path]"),
        ('1 validation error\n\n  File "/usr/lib/a.py", line 3, in f\n    POST /v1/chat', "1 validation error"),
        ("Use /v1/chat/completions, #/$defs/a/b, and/or https://a.example/b/c.py for org/model, image/png", None),
    ],
)
def test_an_errors_text_loses_its_paths_and_nothing_else(message, shown):
    assert presentable(message) == (shown or message)


@pytest.mark.parametrize(
    ("message", "too_long"),
    [
        ("Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).", True),
        ("Multimodal prompt is too long after expanding multimodal tokens.", True),
        ("Requested token count exceeds the model's maximum context length.", True),
        ("Request 1f exceeds the maximum number of tokens: 5000 > 4090", True),
        ("The decoder prompt (length 5000) is longer than the maximum model length of 4096.", True),
        ("max_completion_tokens is too large: 9000.This model supports at most 4096 completion tokens.", False),
    ],
)
def test_each_way_in_which_sglang_and_vllm_say_that_a_prompt_does_not_fit(message, too_long):
    assert says_too_long(message) == too_long


async def test_an_answer_or_event_of_millions_of_items_is_not_parsed():
    items = b"[" + b"{}," * 2_000_000 + b"0]"
    async with answering(OK + b"\r\n" + items) as client:
        with pytest.raises(ServerError, match="keys and values"):
            await client.call("/")
    async with answering(OK + b"\r\n" + sse.event(items)) as client, await client.open("/") as response:
        with pytest.raises(ServerError, match="keys and values"):
            await sse.Events(response).peek(1)


@pytest.mark.parametrize(
    ("status", "stream", "computed"), [(500, False, True), (500, True, False), (503, False, False)]
)
def test_only_a_whole_replys_failure_can_come_after_its_prompt_was_computed(status, stream, computed):
    with pytest.raises(ServerError) as failure, generating({"stream": stream}):
        raise ServerError(status, "No.")
    assert failure.value.after_prefill == computed


def test_an_errors_detail_and_code_show_no_file():
    detail = 'Traceback (most recent call last):\n  File "/opt/a/b.py", line 3, in f\n    secret(x)\nValueError: no'
    error = ServerError.parse(500, json.dumps({"detail": detail, "code": "/opt/a/b.py"}).encode())
    assert (error.message, error.code) == ("ValueError: no", "[path]")
