"""One request, and the response to it."""

import asyncio
import time
from collections.abc import Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from cairn_router.http.upload import Upload
from cairn_worker.http_parts import Congestion, head


class Outlet:
    """The way back to a client."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.congestion: Congestion = None

    def write(self, data: bytes) -> Congestion:
        if not self.transport.is_closing():
            self.transport.write(data)
        return self.congestion


class Exchange:
    def __init__(
        self, method: str, path: str, query: bytes, headers: dict[str, str], outlet: Outlet, *, takes_chunks: bool
    ) -> None:
        self.method, self.path, self.query = method, path, query
        self.headers = headers
        """By their names in lower case."""
        self.upload = Upload(int(headers.get("content-length", 0)))
        self.keep_alive = takes_chunks
        self.finished = False
        self._outlet, self._chunked = outlet, takes_chunks
        self._holds_body_back = headers.get("expect", "").lower() == "100-continue"
        self._unsent_head = b""

    async def read_body(self) -> bytes:
        if self._holds_body_back and not self.upload.refusal:
            self._holds_body_back = False
            self._outlet.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return await self.upload.read()

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        """The head goes out with the first write, which saves a system call."""
        # Whether a body that was not asked for will come is up to the client, so its next request could not be found.
        self.keep_alive = self.keep_alive and not self._holds_body_back
        self._chunked = self._chunked and "content-length" not in headers
        opening = _opening(status, int(time.time()), self._chunked, self.keep_alive)
        self._unsent_head = head(opening, headers)

    def write(self, data: bytes, *, last: bool) -> Congestion:
        if self.method == "HEAD":
            data = b""
        elif self._chunked:
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b"")
        data, self._unsent_head, self.finished = self._unsent_head + data, b"", last
        return self._outlet.write(data)


@lru_cache(maxsize=16)
def _opening(status: int, second: int, chunked: bool, keep_alive: bool) -> str:
    lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"date: {formatdate(second, usegmt=True)}"]
    lines += ["transfer-encoding: chunked"] if chunked else []
    lines += [] if keep_alive else ["connection: close"]
    return "\r\n".join(lines)
