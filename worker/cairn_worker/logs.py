"""Logs as lines of JSON, for the router, the workers and the operator. No prompt or key is ever passed to one."""

import logging
import sys
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime

import msgspec

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""Every line that a task writes carries it, and so do those of the tasks that it starts."""

_PACKAGES = ("cairn_operator", "cairn_router", "cairn_store", "cairn_worker")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        exception = record.exc_info and self.formatException(record.exc_info)
        return _line(record.levelname.lower(), record.name, record.getMessage(), {"exception": exception})


def _line(level: str, logger: str, message: str, fields: dict[str, object]) -> str:
    line = {"time": datetime.now(UTC), "level": level, "logger": logger, "message": message}
    named = (line | {"request_id": request_id.get()} | fields).items()
    return msgspec.json.encode({name: value for name, value in named if value is not None}).decode()


def info(log: logging.Logger, message: str, fields: dict[str, object]) -> None:
    """For the line of every request, on which `logging` would spend a twentieth of the router's time."""
    if log.isEnabledFor(logging.INFO):
        with suppress(OSError):
            sys.stderr.write(_line("info", log.name, message, fields) + "\n")


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
