"""Keeping the usage of `cairn up` in files, one for each day. Its Redis holds replies, and so never writes to disk."""

import asyncio
import logging
import os
from collections import defaultdict
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path

import click
import msgspec

from cairn_cli.processes import started
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.usage import KEPT_DAYS, Usage, read_usage, today
from cairn_store.usage_backup import is_restored, restore

log = logging.getLogger(__name__)

_SAVE_S = 1


class UsageFiles:
    def __init__(self, folder: Path, connection: Connection) -> None:
        self._folder, self._connection = folder, connection
        self._saved_on = today()
        self._is_failing = False

    async def keep_in_step(self, redis_port: int) -> None:
        await started(redis_port)
        try:
            while True:
                await self.sync()
                await asyncio.sleep(_SAVE_S)
        except asyncio.CancelledError:
            await self.sync()
            raise
        finally:
            await self._connection.close()

    async def sync(self) -> None:
        with suppress(StoreUnavailable):
            if not await is_restored(self._connection):
                await restore(self._connection, self._read())
            now, days = today(), defaultdict[date, list[Usage]](list)
            # A router may add to a day just after it has ended.
            async for row in read_usage(self._connection, self._saved_on - timedelta(days=1)):
                days[row.day].append(row)
            # A Redis that has just been emptied must not overwrite what is saved.
            if await is_restored(self._connection) and self._write(days):
                self._saved_on = now

    def _read(self) -> list[Usage]:
        rows, oldest = [], str(today() - timedelta(days=KEPT_DAYS))
        for path in sorted(path for path in self._folder.glob("*.json") if path.stem > oldest):
            try:
                rows += msgspec.json.decode(path.read_bytes(), type=list[Usage])
            except msgspec.DecodeError as error:
                raise click.ClickException(f"{path} is not saved usage: {error}. Mend it, or move it away.") from error
        return rows

    def _write(self, days: dict[date, list[Usage]]) -> bool:
        """A full disk must not stop the endpoint, and Redis still has the rows."""
        try:
            for day, rows in days.items():
                _replace(self._folder / f"{day}.json", msgspec.json.encode(sorted(rows, key=lambda row: row.labels)))
        except OSError as error:
            if not self._is_failing:
                log.warning("Usage cannot be saved, and is lost at the next restart unless this is mended: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and path.read_bytes() == content:
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
