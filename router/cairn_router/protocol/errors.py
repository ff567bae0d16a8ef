"""Errors as clients see them."""

import math
from http import HTTPStatus

from cairn_engines.client import CONTEXT_EXCEEDED, ServerError
from cairn_prompt import Json

_RETRY_AFTER_S = 1
_CLIENT_FAULTS = (400, 413, 422)
_KINDS = {429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | int | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code
        self.retry_after_s = _RETRY_AFTER_S
        self.limit: str | None = None

    def detached(self) -> "ApiError":
        """Without its traceback and cause, which would hold the request for as long as its client does not read."""
        error = ApiError(self.status, self.message, self.code)
        error.retry_after_s, error.limit = self.retry_after_s, self.limit
        return error

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        # pi goes by the message alone, when it decides whether to compact or to retry.
        message = f"{self.message} ({self.code})" if self.code == CONTEXT_EXCEEDED else self.message
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    @property
    def event(self) -> Json:
        """In a stream, the message stands in for the status too."""
        error = self.body["error"]
        return {"error": error | {"message": f"{error['message']} ({self.status} {HTTPStatus(self.status).phrase})"}}

    @property
    def headers(self) -> dict[str, str]:
        return {"retry-after": str(self.retry_after_s)} if self.status in (429, 503) else {}


def raise_if_client_error(error: Exception) -> None:
    """Raises an engine's refusal as the client's error, if another worker would refuse it too."""
    if isinstance(error, ServerError) and error.status in _CLIENT_FAULTS:
        raise ApiError(error.status, error.message, error.code) from error


def worker_busy(error: Exception) -> ApiError | None:
    """A worker's 429, for the client if no other worker takes the request. It says nothing against the worker."""
    if not isinstance(error, ServerError) or error.status != 429:
        return None
    refusal = ApiError(429, f"The model's workers are busy. {error.message}", "rate_limit_exceeded")
    if error.retry_after_s is not None:
        refusal.retry_after_s = error.retry_after_s
    return refusal


def over_limit(cause: str, limit: str, wait_s: float) -> ApiError:
    seconds = math.ceil(wait_s)
    error = ApiError(429, f"{cause} Try again in {seconds} s.", "rate_limit_exceeded")
    error.limit, error.retry_after_s = limit, seconds
    return error


def unavailable(message: str) -> ApiError:
    """The code is 503 too: in the middle of a stream, that is the one signal that every coding client retries."""
    return ApiError(503, message, 503)
