"""Errors as clients see them."""

from cairn_prompt import Json
from cairn_worker.client import ServerError

_RETRY_AFTER_S = 1
_CLIENT_FAULTS = (400, 413, 422)


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | int | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {"retry-after": str(_RETRY_AFTER_S)} if self.status == 503 else {}


def blame_client(error: Exception) -> None:
    """Raises an engine's refusal as the client's error, if another worker would refuse it too."""
    if isinstance(error, ServerError) and error.status in _CLIENT_FAULTS:
        raise ApiError(error.status, error.message, error.code) from error


def unavailable(message: str) -> ApiError:
    """The code is 503 too: in the middle of a stream, that is the one signal that every coding client retries."""
    return ApiError(503, message, 503)
