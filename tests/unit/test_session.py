"""The HTTP client, against servers on loopback that answer as they are told."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import trustme

from cairn_worker.session import ConnectionFailed, Session, Unreachable, _tls
from cairn_worker.sse import Events

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"
WHOLE = OK + b"Content-Type: Text/Plain; charset=utf-8\r\nContent-Length: 2\r\n\r\nab"


@asynccontextmanager
async def answering(*pieces, closes=False, tls=None):
    server = SimpleNamespace(connections=0, pieces=0, left=asyncio.Event())

    async def serve(reader, writer):
        server.connections += 1
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                for piece in pieces:
                    writer.write(piece)
                    server.pieces += 1
                    await writer.drain()
                    await asyncio.sleep(0)
                if closes:
                    break
        writer.close()
        server.left.set()

    listening = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    async with listening, Session() as session, asyncio.timeout(10):
        url = f"{'https' if tls else 'http'}://127.0.0.1:{listening.sockets[0].getsockname()[1]}/"
        server.get = lambda headers={}: session.request("GET", url, headers)
        yield server


async def body_from(server):
    async with await server.get() as response:
        return await response.read()


@pytest.mark.parametrize(
    ("answer", "closes", "connections"),
    [
        (WHOLE, False, 1),
        (CHUNKED + b"1\r\na\r\n1\r\nb\r\n0\r\n\r\n", False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + WHOLE, False, 1),
        (WHOLE.replace(OK, OK + b"connection: close\r\n"), False, 2),
        (b"HTTP/1.0 200 OK\r\n\r\nab", True, 2),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
async def test_a_body_is_read_in_any_framing_and_a_connection_is_reused_if_it_may_be(answer, closes, connections, size):
    async with answering(*(answer[at : at + size] for at in range(0, len(answer), size)), closes=closes) as server:
        assert [await body_from(server), await body_from(server), server.connections] == [b"ab", b"ab", connections]


async def test_a_get_is_repeated_if_the_server_has_just_dropped_its_connection():
    async with answering(WHOLE, closes=True) as server:
        assert [await body_from(server) for _ in range(20)] == [b"ab"] * 20


async def test_an_answer_that_nobody_asked_for_goes_to_no_request():
    async with answering(WHOLE + WHOLE.replace(b"\nab", b"\nxx")) as server:
        assert [await body_from(server), await body_from(server)] == [b"ab", b"ab"]


@pytest.mark.parametrize("answer", [b"", OK, WHOLE[:-1], CHUNKED + b"1\r\na\r\n", CHUNKED + b"zz\r\n", b"SSH-2.0\r\n"])
async def test_an_answer_that_is_cut_or_garbled_is_an_error(answer):
    async with answering(answer, closes=True) as server:
        with pytest.raises(ConnectionFailed):
            await body_from(server)
        with pytest.raises(ConnectionFailed):
            await (await server.get()).feed(lambda _: None)


async def test_leaving_a_response_or_failing_to_take_it_closes_its_connection():
    async with answering(CHUNKED + b"1\r\na\r\n") as server:
        async with await server.get():
            pass
        await server.left.wait()
        server.left.clear()
        with pytest.raises(ZeroDivisionError):
            await (await server.get()).feed(lambda _: 1 / 0)
        await server.left.wait()


@pytest.mark.parametrize("fed", [False, True])
async def test_a_server_is_held_back_while_its_answer_is_not_taken(fed):
    pieces, taken, behind = 1000, [], asyncio.get_running_loop().create_future()

    def take(data):
        taken.append(len(data))
        return None if behind.done() else behind

    async with answering(OK + b"content-length: %d\r\n\r\n" % (pieces << 16), *[b"a" * 2**16] * pieces) as server:
        response = await server.get()
        feeding = asyncio.create_task(response.feed(take)) if fed else None
        await asyncio.sleep(0.3)
        assert server.pieces < pieces / 2
        behind.set_result(None)
        await (feeding or response.feed(take))
    assert sum(taken) == pieces << 16


async def test_events_that_were_peeked_at_are_still_fed():
    text, taken = b"data: 1\r\n\r\n: a comment\n\ndata:2\n\ndata: 3\n\n", []
    async with answering(OK + b"\r\n", *(bytes([byte]) for byte in text), closes=True) as server:
        events = Events(await server.get())
        assert await events.peek(2) == [b"1", b"2"]
        await events.feed(taken.extend)
    assert taken == [b"1", b"2", b"3"]


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    _tls.cache_clear()
    yield authority
    _tls.cache_clear()


def certified(authority, name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


async def test_https_is_spoken_on_one_connection(trusted):
    async with answering(WHOLE, tls=certified(trusted, "127.0.0.1")) as server:
        assert [await body_from(server), await body_from(server), server.connections] == [b"ab", b"ab", 1]


async def test_nothing_is_sent_to_a_server_with_a_strangers_certificate_or_another_name(trusted):
    for tls in (certified(trustme.CA(), "127.0.0.1"), certified(trusted, "other.example")):
        async with answering(WHOLE, tls=tls) as server:
            with pytest.raises(Unreachable, match="CERTIFICATE_VERIFY_FAILED"):
                await server.get()
        assert server.pieces == 0


async def test_a_header_cannot_start_another_line():
    async with answering(WHOLE) as server:
        with pytest.raises(ValueError, match="line break"):
            await server.get({"authorization": "a\r\nx: b"})


async def test_a_refusal_is_told_from_other_failures_to_connect():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with Session() as session:
            with pytest.raises(Unreachable, match=r"Cannot connect to 127\.0\.0\.1") as caught:
                await session.request("GET", f"http://127.0.0.1:{closed.getsockname()[1]}", {})
    assert caught.value.refused
