"""The router's HTTP server, over loopback, as clients and proxies of every age use it."""

import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from cairn_router.http import server as server_module
from cairn_router.http.server import Server

POST = b"POST /echo HTTP/1.1\r\ncontent-length: 2\r\n"


@pytest.fixture
async def site():
    site = SimpleNamespace(terminated=asyncio.Event(), release=asyncio.Event(), left=asyncio.Event(), writes=0)

    async def handle(exchange):
        if exchange.path in ("/echo", "/refuse"):
            body = await exchange.read_body() if exchange.path == "/echo" else b"no"
            body += exchange.headers.get("x-more", "").encode()
            exchange.start(200, {"content-length": str(len(body))})
            exchange.write(body, last=True)
            return
        exchange.start(200, {})
        try:
            while exchange.path == "/flood":
                site.writes += 1
                await (exchange.write(b"a" * 2**16, last=False) or asyncio.sleep(0))
            exchange.write(b"first", last=False)
            await site.release.wait()
            exchange.write(b"last", last=True)
        except asyncio.CancelledError:
            site.left.set()
            raise

    @asynccontextmanager
    async def sent(data):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(data)
        try:
            async with asyncio.timeout(10):
                yield reader, writer
        finally:
            writer.transport.abort()

    listener = socket.create_server(("127.0.0.1", 0))
    address, site.sent = listener.getsockname(), sent
    site.serving = asyncio.create_task(Server(handle, listener).serve_until(site.terminated, 0, 1))
    yield site
    site.serving.cancel()
    await asyncio.wait([site.serving])


@pytest.fixture
def impatient(monkeypatch):
    for name in ("_KEEP_ALIVE_S", "_SWEEP_S"):
        monkeypatch.setattr(server_module, name, 0.3)


def bodies(answers):
    return [answer.partition(b"\r\n\r\n")[2] for answer in answers.split(b"HTTP/1.1 ")[1:]]


async def test_requests_that_are_sent_together_are_answered_in_turn(site):
    chunked = b"POST /echo HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    chunked += b"1\r\nc\r\n1\r\nd\r\n0\r\nx-more: trailer\r\n\r\n"
    unread = POST.replace(b"echo", b"refuse") + b"\r\nxx"
    head = b"HEAD /refuse HTTP/1.1\r\n\r\n"
    requests = POST + b"\r\nab" + chunked + unread + head + POST + b"connection: close\r\n\r\nef"
    async with site.sent(requests) as (reader, _):
        assert bodies(await reader.read()) == [b"ab", b"cd", b"no", b"", b"ef"]


async def test_a_request_may_come_a_byte_at_a_time(site):
    async with site.sent(b"") as (reader, writer):
        for byte in POST + b"X-More: ! \r\nconnection: close\r\n\r\nab":
            writer.write(bytes([byte]))
            await asyncio.sleep(0.001)
        assert bodies(await reader.read()) == [b"ab!"]


async def test_a_body_that_is_held_back_is_asked_for_only_if_it_is_wanted(site):
    async with site.sent(POST + b"expect: 100-continue\r\n\r\n") as (reader, writer):
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(b"ab" + POST.replace(b"echo", b"refuse") + b"expect: 100-continue\r\n\r\n")
        assert bodies(await reader.read()) == [b"ab", b"no"]


@pytest.mark.parametrize(
    ("version", "body"), [(b"1.0", b"firstlast"), (b"1.1", b"5\r\nfirst\r\n4\r\nlast\r\n0\r\n\r\n")]
)
async def test_a_stream_is_chunked_only_for_a_client_that_knows_how(site, version, body):
    site.release.set()
    async with site.sent(b"GET /stream HTTP/%b\r\nconnection: close\r\n\r\n" % version) as (reader, _):
        assert bodies(await reader.read()) == [body]


@pytest.mark.parametrize(
    "framed", [b"content-length: 2\r\n\r\nab", b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"]
)
async def test_an_offer_of_http_2_is_passed_over(site, framed):
    async with site.sent(b"POST /echo HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n" + framed) as (reader, _):
        assert bodies(await reader.read()) == [b"ab"]


async def test_a_client_that_is_refused_early_can_send_the_rest_and_then_read_why(site):
    opening = b"POST /refuse HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % 2**24
    async with site.sent(opening + b"a" * 2**24) as (reader, writer):
        await writer.drain()
        assert bodies(await reader.read()) == [b"no"]


async def test_what_is_not_http_gets_a_400_that_says_so(site):
    async with site.sent(b"\x16\x03\x01 a TLS hello") as (reader, _):
        answer = await reader.readuntil(b"}}")
    assert answer.startswith(b"HTTP/1.1 400")
    assert b"not valid HTTP" in answer


async def test_a_client_that_leaves_cancels_its_handler(site):
    async with site.sent(b"GET /stream HTTP/1.1\r\n\r\n") as (reader, writer):
        await reader.readuntil(b"first")
        writer.close()
        await site.left.wait()


async def test_a_writer_waits_for_a_reader_that_is_behind(site):
    async with site.sent(b"GET /flood HTTP/1.1\r\n\r\n") as (reader, _):
        await asyncio.sleep(0.3)
        stalled = site.writes
        assert stalled < 400
        await reader.readexactly(2 * stalled * 2**16)


async def test_an_idle_connection_is_closed_and_a_quiet_stream_is_not(impatient, site):
    async with site.sent(b"GET /stream HTTP/1.1\r\n\r\n"), site.sent(b"GET / HT") as (idle, _):
        assert await idle.read() == b""
        assert not site.left.is_set()


@pytest.mark.parametrize("ends", [True, False])
async def test_a_drain_closes_idle_connections_and_gives_a_stream_its_time(site, ends):
    async with site.sent(b"GET /stream HTTP/1.1\r\n\r\n") as (busy, _), site.sent(POST + b"\r\nab") as (idle, _):
        await busy.readuntil(b"first\r\n"), await idle.readuntil(b"\r\nab")
        site.terminated.set()
        assert await idle.read() == b""
        if ends:
            site.release.set()
        assert await busy.read() == (b"4\r\nlast\r\n0\r\n\r\n" if ends else b"")
        await site.serving


async def test_a_drain_waits_until_a_slow_reader_has_its_answer(site):
    opening = b"POST /echo HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % 2**24
    async with site.sent(opening + b"a" * 2**24) as (reader, _):
        await reader.readuntil(b"\r\n\r\n")
        site.terminated.set()
        await asyncio.sleep(0.3)
        assert not site.serving.done()
        assert len(await reader.read()) == 2**24
