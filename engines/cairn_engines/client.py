"""HTTP calls to an inference server."""

import errno
import io
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any, Self

import aiohttp
import msgspec

from cairn_engines.error_text import presentable, says_too_long
from cairn_engines.wire import AFTER_PREFILL_HEADER, bearer
from cairn_prompt import bounded_json
from cairn_prompt.bounded_json import text_of

Session = aiohttp.ClientSession

trace_headers: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)
"""They go with each call that a task makes, and with those of the tasks that it starts."""

CONTEXT_EXCEEDED = "context_length_exceeded"

MAX_BODY_BYTES = 64 * 2**20
"""Of an answer, or of one event. Twice a request's limit, since a rendered prompt is about as long as its request."""
_MAX_PAGE_BYTES = 16 * 2**20
"""Of the answer to a GET. Every worker is probed each second."""
_MAX_ERROR_BYTES, _MAX_CODE_CHARACTERS = 2**20, 100
_CONNECT_S = 5
# Idle connections are dropped well before the 5 s after which many servers drop them.
_IDLE_S = 2


class ConnectionFailed(Exception):
    """It stands in for aiohttp's errors, some of which hold the request's key or quote the reply."""


class Unreachable(ConnectionFailed):
    def __init__(self, error: aiohttp.ClientConnectorError) -> None:
        super().__init__(f"Cannot connect to {error.host}:{error.port}: {error.os_error}")
        # The errors of a name with several addresses come joined, as text.
        self.refused = f"[Errno {errno.ECONNREFUSED}]" in str(error.os_error)


class ServerError(Exception):
    """The server's own error, from any of the shapes that OpenAI-style servers give one."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code
        self.retry_after_s: int | None = None
        self.after_prefill = False
        """The prompt was computed first, and stays in a cache."""

    def __repr__(self) -> str:
        """For logs, which hold no prompt: the message may quote the request or the reply."""
        return f"ServerError({self.status})"

    @classmethod
    def too_long(cls, prompt_tokens: int, context_tokens: int) -> Self:
        cause = f"The prompt has {prompt_tokens} tokens, and the model takes {context_tokens} with its reply."
        return cls(400, f"{cause} Shorten the conversation, or raise spec.model.contextLength.", CONTEXT_EXCEEDED)

    @classmethod
    def parse(cls, status: int, body: bytes) -> Self:
        try:
            document = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return cls(status, presentable(body.decode(errors="replace"))[:200] or f"HTTP {status}")
        error = document.get("error", document)
        if not isinstance(error, dict):
            error = {"message": error}
        message, code = presentable(text_of(error.get("message", error.get("detail", error)))), error.get("code")
        if error.get("type") == "exceed_context_size_error" or says_too_long(message):
            code = CONTEXT_EXCEEDED
        return cls(status, message, presentable(code[:_MAX_CODE_CHARACTERS]) if isinstance(code, str) else None)

    @classmethod
    def in_stream(cls, payload: bytes) -> Self:
        """vLLM checks some fields only after it has answered 200, and then gives the status as the error's code."""
        error = msgspec.json.decode(payload, type=dict[str, Any])["error"]
        code = error.get("code") if isinstance(error, dict) else None
        status = code if code in (400, 429) else 502
        return cls.parse(status, payload) if len(payload) <= _MAX_ERROR_BYTES else cls.unquoted(status)

    @classmethod
    def unquoted(cls, status: int) -> Self:
        """It may only be quoting a long request. Its status still says whose fault this is."""
        return cls(status, f"It answered {status}, with a message too long to pass on.")


class TooLarge(ServerError):
    def __init__(self, what: str, limit: int, unit: str = "") -> None:
        """Without a unit, the limit is in bytes."""
        shown = f"{limit:,} {unit}" if unit else f"{limit / 2**20:.3g} MiB"
        super().__init__(502, f"{what} is over the limit of {shown}.")


FAILURES = (ConnectionFailed, ServerError, msgspec.DecodeError, TimeoutError)
"""All that a call to another server can raise."""


def new_session() -> Session:
    """A pool of connections. Use it in `async with`."""
    return Session(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, use_dns_cache=False),
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "cairn", "Accept-Encoding": "identity"},
        auto_decompress=False,
    )


class Response:
    """An answer that is never read without a limit. Leaving its context early tells the server to stop."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status, self.headers = response.status, response.headers

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._response.close()

    @property
    def content_type(self) -> str:
        return self._response.content_type

    async def read_some(self) -> bytes:
        """All that has come, or nothing at the end."""
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise ConnectionFailed("Its answer was cut off.") from error

    async def blocks(self, max_bytes: int) -> AsyncIterator[bytes]:
        size = 0
        while block := await self.read_some():
            if (size := size + len(block)) > max_bytes:
                raise TooLarge("Its answer", max_bytes)
            yield block

    async def read(self, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        body = io.BytesIO()
        async for block in self.blocks(max_bytes):
            body.write(block)
        return body.getvalue()


class Client:
    def __init__(self, session: Session, url: str, token: str, headers: Mapping[str, str] = {}) -> None:
        self.url = url
        self._session = session
        self._headers = {"Content-Type": "application/json", **bearer(token), **headers}

    async def open(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None, max_bytes: int = MAX_BODY_BYTES
    ) -> Response:
        """POST the body, or GET if there is none. Use the response in `async with`. `max_bytes` bounds an error."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        named = {**self._headers, **(trace_headers.get() or {}), **(headers or {})}
        try:
            sent = self._session.request(method, self.url + path, data=data, headers=named, allow_redirects=False)
            response = Response(await sent)
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(error) from error
        except aiohttp.ConnectionTimeoutError as error:
            raise TimeoutError from error
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise ConnectionFailed("Its address is not a valid http:// or https:// URL.") from error
        except aiohttp.ClientError as error:
            raise ConnectionFailed("It closed the connection, or its answer is not valid HTTP.") from error
        if response.status < 300:
            return response
        async with response:
            raise await _refusal(response, min(max_bytes, _MAX_ERROR_BYTES))

    async def read(self, path: str, body: object = None) -> bytes:
        async with await self.open(path, body) as response:
            return parsable(await response.read(_MAX_PAGE_BYTES if body is None else MAX_BODY_BYTES))

    async def call(self, path: str, body: object = None) -> Any:
        return msgspec.json.decode(await self.read(path, body))


@contextmanager
def generating(body: Mapping[str, Any]) -> Iterator[None]:
    """Around a counted prompt's request. If that is not streamed, the server can fail after all the work is done."""
    try:
        yield
    except ServerError as error:
        error.after_prefill |= error.status == 500 and not body.get("stream")
        raise


def parsable(answer: bytes) -> bytes:
    """Holds a server's JSON to the limit on items that a client's has."""
    if len(answer) > 2 * bounded_json.MAX_ITEMS:
        try:
            bounded_json.check_items([answer])
        except bounded_json.TooLarge as error:
            raise TooLarge("Its answer", bounded_json.MAX_ITEMS, "keys and values") from error
    return answer


async def _refusal(response: Response, max_bytes: int) -> ServerError:
    try:
        refusal = ServerError.parse(response.status, await response.read(max_bytes))
    except TooLarge:
        refusal = ServerError.unquoted(response.status)
    refusal.after_prefill = AFTER_PREFILL_HEADER in response.headers
    refusal.retry_after_s = _seconds_until(response.headers.get("Retry-After", ""))
    return refusal


def _seconds_until(retry_after: str) -> int | None:
    """The header has seconds, or a date."""
    with suppress(ValueError, OverflowError):
        return max(0, math.ceil(float(retry_after)))
    with suppress(ValueError, OverflowError):
        return max(0, math.ceil(parsedate_to_datetime(retry_after).timestamp() - time.time()))
    return None
