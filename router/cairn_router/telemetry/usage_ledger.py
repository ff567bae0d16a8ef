"""Getting each request's usage into Redis exactly once, also if Redis is away when the request ends."""

import asyncio
import itertools
import logging
import secrets
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.requests import RequestRecord, save_request
from cairn_store.usage import MAX_BATCH, MAX_USER_ROWS, OTHER_USERS, Usage, add_usage

log = logging.getLogger(__name__)

_RETRY_S = 1


class UsageLedger:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._writer, self._numbers = secrets.token_hex(8), itertools.count()
        self._unconfirmed: dict[int, Usage] = {}
        """Redis may have added these, so each is sent again as it was, under its number."""
        self._unsent: defaultdict[str, dict[tuple[object, ...], Usage]] = defaultdict(dict)
        """What came after them, summed, by team and labels."""
        self._is_behind = False

    async def save(self, record: RequestRecord, ttl_s: int, usage: Usage | None) -> None:
        """The usage rides on the call that saves the request's record."""
        if usage and self._is_behind:
            self._hold(usage)
            usage = None
        number, confirmed = next(self._numbers) if usage else 0, False
        try:
            await save_request(self._connection, record, ttl_s, usage.entry(self._writer, number) if usage else b"")
            confirmed = True
        except StoreUnavailable:
            self._is_behind |= usage is not None
        finally:  # A client that leaves cancels the call.
            if usage and not confirmed:
                self._unconfirmed[number] = usage

    async def keep_flushing(self) -> None:
        was_failing = False
        while True:
            await asyncio.sleep(_RETRY_S)
            is_failing = not await self._flush()
            if is_failing and not was_failing:
                log.warning("Redis does not take usage, so this router holds it in memory until Redis does")
            elif was_failing and not is_failing:
                log.info("Redis has the usage that this router held")
            was_failing = is_failing

    async def close(self) -> None:
        """What Redis still does not take goes to the log, from which a bill can be corrected."""
        if await self._flush():
            return
        await asyncio.sleep(_RETRY_S)  # The connection rests after a failure.
        if not await self._flush():
            held = (usage for rows in self._unsent.values() for usage in rows.values())
            for usage in (*self._unconfirmed.values(), *held):
                log.error("usage was not saved", extra={"fields": msgspec.to_builtins(usage)})

    def _hold(self, usage: Usage) -> None:
        rows = self._unsent[usage.team]
        if usage.user and usage.labels not in rows and len(rows) >= MAX_USER_ROWS:
            usage = replace(usage, user=OTHER_USERS)
        before = rows.get(usage.labels)
        rows[usage.labels] = before.plus(usage) if before else usage

    async def _flush(self) -> bool:
        """Whether Redis now has everything."""
        while self._unconfirmed:
            batch = dict(itertools.islice(self._unconfirmed.items(), MAX_BATCH))
            try:
                await add_usage(self._connection, [one.entry(self._writer, number) for number, one in batch.items()])
            except StoreUnavailable:
                return False
            for number in batch:
                self._unconfirmed.pop(number, None)
            if not self._unconfirmed:
                held, self._unsent, self._is_behind = self._unsent, defaultdict(dict), False
                self._unconfirmed = {next(self._numbers): usage for rows in held.values() for usage in rows.values()}
        return True
