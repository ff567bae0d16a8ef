"""A key that is kept in a file, such as a mounted Secret, and may change while the router runs."""

import hmac
import logging
import math
import time
from pathlib import Path

log = logging.getLogger(__name__)

_REREAD_S = 1


class KeyFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._key: bytes | None = None
        self._read_at = -math.inf

    def read(self) -> bytes:
        if time.monotonic() - self._read_at >= _REREAD_S:
            self._key, self._read_at = self._read(), time.monotonic()
        return self._key or b""

    def matches(self, given: str) -> bool:
        """While the file is empty or cannot be read, no key matches: not even the key that it last held."""
        return bool(key := self.read()) and hmac.compare_digest(given.encode(), key)

    def _read(self) -> bytes:
        try:
            key, cause = self._path.read_bytes().strip(), "it is empty"
        except OSError as error:
            key, cause = b"", str(error.strerror)
        if not key and self._key != b"":
            log.warning("no key is taken from %s: %s", self._path, cause)
        return key
