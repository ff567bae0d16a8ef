"""The client's side of a request, on raw ASGI."""

import asyncio
import os
from collections.abc import Mapping
from tempfile import SpooledTemporaryFile

import msgspec
from starlette.types import Receive, Send

from cairn_prompt import Json
from cairn_router.body import MOST_BODY_BYTES
from cairn_router.dialects.dialect import KEEP_ALIVE_S, Dialect
from cairn_router.errors import ApiError, unavailable

_MOST_UNSPOOLED_BYTES = 2 * 2**20
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def new_request_id() -> str:
    return "req_" + os.urandom(10).hex()


class ClientLeft(Exception):
    pass


class Downstream:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.request_id = new_request_id()
        self.dialect = Dialect()
        """Replies and errors are given here in the chat form, and go out in this."""
        self.headers: Mapping[str, str] = {}
        """More headers for the response. They can change until it has started."""
        self.started = False
        self.committed = False
        """The client has had part of a reply, so no other worker can give it one."""
        self.finished = False

    async def read_body(self, declared_bytes: int) -> bytes:
        try:
            return await self._read_body(declared_bytes)
        except OSError as error:
            raise unavailable(f"The router could not keep this large body on its disk: {error.strerror}.") from error

    async def _read_body(self, declared_bytes: int) -> bytes:
        """A large body waits on disk until it is whole, so that many at once do not fill the memory."""
        with SpooledTemporaryFile(_MOST_UNSPOOLED_BYTES) as body:
            while max(declared_bytes, body.tell()) <= MOST_BODY_BYTES:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ClientLeft
                body.write(message.get("body", b""))
                if not message.get("more_body") and body.tell() <= MOST_BODY_BYTES:
                    body.seek(0)
                    return body.read()
        raise ApiError(413, f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB.")

    async def gone(self) -> None:
        """Returns when the client has left, or the response is complete."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def keep_alive(self) -> None:
        """While a stream waits for its first token, so that no proxy takes it for dead."""
        await asyncio.sleep(KEEP_ALIVE_S)
        while not self.committed:
            if not self.started:
                self.headers = {}  # A retry would make them untrue.
                await self._start(200, _STREAM_HEADERS)
            await self._write(self.dialect.keep_alive(), last=False)
            await asyncio.sleep(KEEP_ALIVE_S)

    async def send_events(self, payloads: list[bytes]) -> None:
        await self._stream(self.dialect.events(payloads), last=False)

    async def end_events(self, payloads: list[bytes]) -> None:
        await self._stream(self.dialect.last_events(payloads), last=True)

    async def send_reply(self, reply: Json) -> None:
        await self.send_json(200, self.dialect.whole(reply))

    async def send_json(self, status: int, document: object) -> None:
        body = msgspec.json.encode(document)
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body))})
        await self._write(body, last=True)

    async def send_error(self, error: ApiError) -> None:
        if self.finished:
            return
        if self.started or self.dialect.wants_as_event(error):
            await self._stream(self.dialect.error_events(error), last=True)
        else:
            self.headers = {**self.headers, **error.headers}
            await self.send_json(error.status, self.dialect.error_body(error))

    async def _stream(self, events: bytes, *, last: bool) -> None:
        self.committed = True
        if not self.started:
            await self._start(200, _STREAM_HEADERS)
        await self._write(events, last=last)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        named = {**headers, "x-request-id": self.request_id, **self.dialect.headers, **self.headers}
        encoded = [(name.encode(), value.encode()) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, body: bytes, *, last: bool) -> None:
        self.finished = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
