"""The router's HTTP, as clients and proxies of every age use it, and as slow ones do."""

import itertools
import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest
import requests

from cairn_cli.processes import free_ports
from cairn_store.catalog import Catalog, Deployment, WorkerEntry
from tests.rigs.bad_requests import DIALECTS, Chat
from tests.rigs.replica import replica
from tests.rigs.scripted_worker import DONE, STREAM, choice, event, routed, says_yes, scripted_worker
from tests.rigs.services import CAIRN, answers, eventually, service

BODY = Chat("scripted").body()
POST = b"POST /v1/chat/completions HTTP/1.1\r\n"
FRAMED = b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


@pytest.fixture(scope="module")
def shared():
    with routed() as router:
        yield router


@pytest.fixture
def router(shared):
    shared.scripted[0].answer = says_yes
    yield shared
    assert "Traceback" not in shared.output


def sent(router, data):
    client = socket.create_connection(("127.0.0.1", urlsplit(router.url).port), timeout=50)
    client.sendall(data)
    return client


def answer(client):
    response = HTTPResponse(client)
    response.begin()
    return response.status, response.read()


def test_requests_that_are_sent_together_are_answered_in_turn(router):
    together = POST + FRAMED + b"GET /nowhere HTTP/1.1\r\n\r\n" + POST + b"connection: close\r\n" + CHUNKED
    with sent(router, together) as client:
        answers = client.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [one[:3] for one in answers] == [b"200", b"404", b"200"]


def test_a_client_that_sends_thousands_of_requests_ahead_is_cut_off(router):
    with sent(router, b"GET /healthz HTTP/1.1\r\n\r\n" * 2000) as client, suppress(ConnectionError):
        assert client.makefile("rb").read().count(b"HTTP/1.1 200") < 2000


def test_a_request_may_come_a_byte_at_a_time(router):
    with sent(router, b"") as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in POST + FRAMED:
            client.sendall(bytes([byte]))
        assert answer(client)[0] == 200


def test_a_body_that_is_held_back_is_asked_for_only_if_it_is_wanted(router):
    expecting = POST + b"expect: 100-continue\r\ncontent-length: %d\r\n\r\n"
    with sent(router, expecting % len(BODY)) as client:
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(BODY)
        assert answer(client)[0] == 200
        client.sendall(expecting % 2**30)
        assert client.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("framed", [FRAMED, CHUNKED], ids=["length", "chunked"])
def test_an_offer_of_http_2_is_passed_over(router, framed):
    with sent(router, b"") as client:
        for _ in range(2):
            client.sendall(POST + b"connection: upgrade\r\nupgrade: h2c\r\n" + framed)
            assert answer(client)[0] == 200


def test_a_client_that_is_refused_early_can_send_the_rest_and_then_read_why(router):
    size = 2**25 + 1
    with sent(router, POST + b"connection: close\r\ncontent-length: %d\r\n\r\n" % size + b"a" * size) as client:
        assert answer(client)[0] == 413


@pytest.mark.parametrize("opening", [b"\x16\x03\x01 a TLS hello", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_what_is_not_a_request_gets_a_400_in_json(router, opening):
    with sent(router, opening) as client:
        status, body = answer(client)
    assert (status, json.loads(body)["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/render"])
def test_a_client_that_leaves_in_its_upload_is_no_failure(router, path):
    sent(router, b"POST %b HTTP/1.1\r\n%b" % (path.encode(), FRAMED[:-5])).close()
    assert requests.get(f"{router.url}/healthz").ok


def test_a_worker_is_held_back_while_its_client_does_not_read_and_let_go_when_it_leaves(router):
    written, ended = [], threading.Event()

    def flood():
        try:
            while True:
                written.append(1)
                yield b'data: {"padding": "%b", "choices": [{"delta": {"content": "a"}}]}\n\n' % (b"a" * 2**16)
        finally:
            ended.set()

    def stands_still():
        before = len(written)
        time.sleep(0.5)
        return len(written) == before

    router.scripted[0].answer = lambda _: (200, STREAM, flood())
    with requests.post(router.url + Chat.path, Chat("scripted").body(stream=True), stream=True) as response:
        eventually(stands_still)
        assert (stalled := len(written)) < 1000
        assert len(response.raw.read(2 * stalled * 2**16)) == 2 * stalled * 2**16
    assert ended.wait(30)


@pytest.mark.slow
def test_a_stopping_replica_lingers_then_gives_streams_their_time_and_tells_those_that_it_cuts(tmp_path):
    releases = {"short": threading.Event(), "long": threading.Event()}

    def held(body):
        yield event(choice("Yes"))
        releases[body["user"]].wait(60)
        yield event(choice(None, "stop")) + DONE

    def stream(name):
        return requests.post(router.url + Chat.path, Chat("scripted").body(stream=True, user=name), stream=True)

    with scripted_worker() as worker:
        worker.answer = lambda body: (200, STREAM, held(body))
        served = Deployment("scripted", (WorkerEntry("w", worker.url, "decode", "r", "openai"),), "")
        with replica(tmp_path, Catalog((served,)), "--no-auth", "--drain-s=4") as router:
            short, long = stream("short"), stream("long")
            with sent(router, b"GET /v1/models HTTP/1.1\r\n\r\n") as idle:
                assert answer(idle)[0] == 200
                router.process.terminate()
                eventually(lambda: requests.get(f"{router.url}/v1/models").headers.get("connection") == "close")
                assert idle.recv(1) == b""
            assert not answers(f"{router.url}/v1/models")
            releases["short"].set()
            assert short.text.endswith("data: [DONE]\n\n")
            assert "The router is stopping." in long.text
            releases["long"].set()
            assert (router.process.wait(30), "Traceback" in router.output) == (0, False)


@pytest.mark.slow
def test_slow_senders_get_a_408_and_a_quiet_stream_gets_keep_alives(router):
    """All at once, since each takes half a minute."""

    def quiet():
        yield event(choice("Yes"))
        time.sleep(32)
        yield event(choice(None, "stop")) + DONE

    def longest_silence(api):
        with requests.post(router.url + api.path, api.body(stream=True), stream=True) as response:
            times, blocks = zip(*((time.monotonic(), block) for block in response.iter_content(None)), strict=True)
        assert any(end in blocks[-1] for end in (b"[DONE]", b"message_stop", b"response.completed"))
        return max(after - before for before, after in itertools.pairwise(times))

    def status_for(opening, drip=b""):
        with sent(router, opening) as client:
            client.settimeout(1)
            for _ in range(45):
                with suppress(TimeoutError):
                    return client.recv(12)[9:]
                client.sendall(drip)
        return None

    router.scripted[0].answer = lambda _: (200, STREAM, quiet())
    upload = POST + b"content-length: 1000\r\n\r\n{"
    slow = [(POST,), (POST, b"x-more: 1\r\n"), (upload,), (upload, b" ")]
    with ThreadPoolExecutor(8) as threads:
        statuses = [threads.submit(status_for, *one) for one in slow]
        assert max(threads.map(longest_silence, [dialect("scripted") for dialect in DIALECTS])) <= 15
        assert [status.result() for status in statuses] == [b"408"] * len(slow)


def test_connections_are_refused_before_they_take_the_files_that_workers_need(router):
    port, limited = free_ports(1)[0], ["prlimit", "--nofile=64:400", *CAIRN, "route", "--state-dir={folder}/state"]
    with (
        service([*limited, f"--port={port}", f"--worker={router.scripted[0].url}"], port) as small,
        ExitStack() as held,
    ):
        small.wait_for("/readyz")
        first, *_, last = [held.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(450)]
        assert b"This router has 100 connections" in last.recv(1000)
        first.sendall(POST + b"host: localhost\r\n" + FRAMED)
        assert first.recv(1000).startswith(b"HTTP/1.1 200")


def test_long_heads_share_a_bound_that_costs_the_usual_ones_nothing(router):
    many = POST + b"a:\r\n" * 100_000
    with ExitStack() as stack:
        clients = [stack.enter_context(sent(router, many)) for _ in range(8)]
        refused, _, _ = select.select(clients, [], [], 20)
        assert refused
        assert answer(sent(router, POST + FRAMED))[0] == 200
    eventually(lambda: answer(sent(router, many + FRAMED))[0] == 200)
