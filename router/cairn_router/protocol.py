"""HTTP with a bound on a request's head. httptools has none, and would keep any amount before a key is asked for."""

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from cairn_router.errors import ApiError

MOST_HEAD_BYTES = 2**20
"""Well over what one read brings, since a read is counted whole."""

_LINGER_S = 5
_ERROR = ApiError(431, f"The URL and headers are over the limit of {MOST_HEAD_BYTES // 2**20} MiB.")


class BoundedHttp(HttpToolsProtocol):
    _held_bytes = 0
    """Since the parser last passed anything on. A chunked body's trailers count too."""

    def data_received(self, data: bytes) -> None:
        if self._held_bytes > MOST_HEAD_BYTES:
            return
        self._held_bytes += len(data)
        super().data_received(data)
        if self._held_bytes > MOST_HEAD_BYTES:
            self._refuse()

    def on_headers_complete(self) -> None:
        self._held_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def _refuse(self) -> None:
        if self.transport.is_closing() or (self.cycle and not self.cycle.response_complete):
            return self.transport.abort()
        body = msgspec.json.encode(_ERROR.body)
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[_ERROR.status] + head + body)
        # Closing now would reset the connection, and a client that is still sending would never read this.
        self.loop.call_later(_LINGER_S, self.transport.close)
        return None
