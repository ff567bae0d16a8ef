"""The client's side of a request, in its dialect."""

import asyncio
import os
from collections.abc import Callable, Mapping

import msgspec

from cairn_prompt import Json
from cairn_router.dialects import dialect_for
from cairn_router.dialects.dialect import KEEP_ALIVE_S
from cairn_router.errors import ApiError
from cairn_router.http.exchange import Exchange
from cairn_worker.http_parts import Congestion

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def new_request_id() -> str:
    return "req_" + os.urandom(10).hex()


class Downstream:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.request_id = new_request_id()
        self.dialect = dialect_for(exchange.path, exchange.headers, self.request_id)
        """Replies and errors are given here in the chat form, and go out in this."""
        self.more_headers: Callable[[], Mapping[str, str]] = dict
        """Asked when the response starts."""
        self.started = False
        self.committed = False
        """The client has had part of a reply, so no other worker can give it one."""

    async def keep_alive(self) -> None:
        """While a stream waits for its first token, so that no proxy takes it for dead."""
        await asyncio.sleep(KEEP_ALIVE_S)
        while not self.committed:
            if not self.started:
                self.more_headers = dict  # A retry would make them untrue.
                self._start(200, _STREAM_HEADERS)
            self.exchange.write(self.dialect.keep_alive(), last=False)
            await asyncio.sleep(KEEP_ALIVE_S)

    def send_events(self, payloads: list[bytes]) -> Congestion:
        return self._stream(self.dialect.events(payloads), last=False)

    def end_events(self, payloads: list[bytes]) -> None:
        self._stream(self.dialect.last_events(payloads), last=True)

    def send_reply(self, reply: Json) -> None:
        self.send_json(200, self.dialect.whole(reply))

    def send_json(self, status: int, document: object, headers: Mapping[str, str] = {}) -> None:
        body = msgspec.json.encode(document)
        self._start(status, {"content-type": "application/json", "content-length": str(len(body)), **headers})
        self.exchange.write(body, last=True)

    def send_error(self, error: ApiError) -> None:
        if self.exchange.finished:
            return
        if self.started or self.dialect.wants_as_event(error):
            self._stream(self.dialect.error_events(error), last=True)
        else:
            self.send_json(error.status, self.dialect.error_body(error), error.headers)

    def _stream(self, events: bytes, *, last: bool) -> Congestion:
        self.committed = True
        if not self.started:
            self._start(200, _STREAM_HEADERS)
        return self.exchange.write(events, last=last)

    def _start(self, status: int, headers: Mapping[str, str]) -> None:
        named = {**headers, "x-request-id": self.request_id, **self.dialect.headers, **self.more_headers()}
        self.exchange.start(status, named)
        self.started = True
