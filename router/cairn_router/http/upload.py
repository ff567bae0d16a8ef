"""A request's body as it arrives. A large one waits on disk until it is whole, so that many do not fill the memory."""

from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO

from cairn_router.body import MOST_BODY_BYTES
from cairn_router.errors import ApiError, unavailable
from cairn_worker.http_parts import Bell

_MOST_UNSPOOLED_BYTES = 2 * 2**20


class Upload:
    def __init__(self, declared_bytes: int) -> None:
        self.refusal: ApiError | None = None
        self.arrived = False
        self._parts: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._bytes = 0
        self._open, self._news = True, Bell()
        self._check(declared_bytes)

    def add(self, data: bytes) -> None:
        self._bytes += len(data)
        self._check(self._bytes)
        if self._open:
            self._parts.append(data)
            if self._bytes > _MOST_UNSPOOLED_BYTES:
                self._spool()

    def end(self) -> None:
        self.arrived, self._open = True, False
        self._news.ring()

    def discard(self) -> None:
        """With all that is still to come."""
        self._open = False
        self._parts.clear()
        if self._file:
            with suppress(OSError):
                self._file.close()

    async def read(self) -> bytes:
        while self._open:
            await self._news.wait()
        if self.refusal:
            raise self.refusal
        if self._file:
            self._file.seek(0)
        body = self._file.read() if self._file else b"".join(self._parts)
        self.discard()
        return body

    def _check(self, size: int) -> None:
        if size > MOST_BODY_BYTES:
            self._refuse(ApiError(413, f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB."))

    def _spool(self) -> None:
        try:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            self._file.writelines(self._parts)
            self._file.flush()
        except OSError as error:
            self._refuse(unavailable(f"The router could not keep this large body on its disk: {error.strerror}."))
        self._parts.clear()

    def _refuse(self, refusal: ApiError) -> None:
        self.refusal = refusal
        self.discard()
        self._news.ring()
