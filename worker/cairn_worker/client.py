"""HTTP calls to an inference server."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from cairn_worker.session import ConnectionFailed, Response, Session
from cairn_worker.wire import bearer

CONTEXT_EXCEEDED = "context_length_exceeded"


class ServerError(Exception):
    """The server's own error, from any of the shapes that OpenAI-style servers give one."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code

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
        except msgspec.DecodeError:
            return cls(status, body[:200].decode(errors="replace") or f"HTTP {status}")
        error = document.get("error", document)
        if not isinstance(error, dict):
            return cls(status, str(error))
        message, code = str(error.get("message", error)).strip(), error.get("code")
        if error.get("type") == "exceed_context_size_error" or "context length" in message:
            code = CONTEXT_EXCEEDED
        return cls(status, message, code if isinstance(code, str) else None)

    @classmethod
    def in_stream(cls, payload: bytes) -> Self:
        """vLLM checks some fields only after it has answered 200, and then gives the status as the error's code."""
        error = msgspec.json.decode(payload, type=dict[str, Any])["error"]
        return cls.parse(400 if isinstance(error, dict) and error.get("code") == 400 else 502, payload)


FAILURES = (ConnectionFailed, ServerError, msgspec.DecodeError, TimeoutError)
"""All that a call to another server can raise."""


class Client:
    def __init__(self, session: Session, url: str, token: str) -> None:
        self.url = url
        self._session = session
        self._headers = {"Content-Type": "application/json", **bearer(token)}

    async def open(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Response:
        """POST the body, or GET if there is none. Use the response in `async with`."""
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        named = {**self._headers, **headers} if headers else self._headers
        response = await self._session.request(method, self.url + path, named, data)
        if response.status < 300:
            return response
        async with response:
            raise ServerError.parse(response.status, await response.read())

    async def read(self, path: str, body: object = None) -> bytes:
        async with await self.open(path, body) as response:
            return await response.read()

    async def call(self, path: str, body: object = None) -> Any:
        return msgspec.json.decode(await self.read(path, body))
