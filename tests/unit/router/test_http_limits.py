import asyncio
import gc
import socket
import tracemalloc

import pytest

from cairn_router.api import http_limits
from cairn_router.api.http_server import HttpServer

HEADERS = b"a: " + b"a" * 500_000 + b"\r\n"
GET = b"GET / HTTP/1.1\r\nhost: a\r\n"


async def waiting(scope, receive, send):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "sent",
    [
        GET + b"\r\n" + GET + HEADERS + b"b: b\r\nc",
        GET + b"transfer-encoding: chunked\r\n\r\n0\r\n" + HEADERS + b"\r\n",
        GET + b"content-length: 60000\r\n\r\n" + b"a" * 60_000,
    ],
    ids=["another head", "trailers", "body"],
)
async def test_a_waiting_request_whose_client_has_left_keeps_only_its_own_head(sent):
    listener = socket.create_server(("127.0.0.1", 0))
    server = HttpServer(waiting, listener)
    serving = asyncio.create_task(server.serve_forever())

    async def leave(count):
        for _ in range(count):
            _, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(sent)
            writer.close()
            await writer.wait_closed()
        async with asyncio.timeout(10):
            while server.server_state.connections or len(server.server_state.tasks) < count:
                await asyncio.sleep(0.01)

    await leave(1)
    tracemalloc.start()
    try:
        await leave(20)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 20 * 32 * 2**10
    finally:
        tracemalloc.stop()
        serving.cancel()
        await asyncio.wait([serving])


async def test_the_body_of_a_pipelined_request_counts_as_a_long_head_does(monkeypatch):
    monkeypatch.setattr(http_limits, "_LONG_HEADS_BYTES", 10_000)
    listener = socket.create_server(("127.0.0.1", 0))
    serving = asyncio.create_task(HttpServer(waiting, listener).serve_forever())
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    try:
        writer.write(GET + b"\r\n" + GET + b"content-length: 50000\r\n\r\n" + b"a" * 50_000)
        async with asyncio.timeout(10):
            assert await reader.read() == b""
    finally:
        writer.close()
        serving.cancel()
        await asyncio.wait([serving])


async def test_cookies_do_not_reach_the_application():
    scopes = asyncio.Queue()

    async def application(scope, receive, send):
        scopes.put_nowait(scope)
        await waiting(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    serving = asyncio.create_task(HttpServer(application, listener).serve_forever())
    _, writer = await asyncio.open_connection(*listener.getsockname())
    try:
        writer.write(GET + b"Cookie: a=b\r\n\r\n")
        assert (await scopes.get())["headers"] == [(b"host", b"a")]
    finally:
        writer.close()
        serving.cancel()
        await asyncio.wait([serving])
