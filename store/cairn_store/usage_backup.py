"""Putting saved usage back into a Redis that has started empty."""

from collections.abc import Iterable

from cairn_store.connection import PREFIX, Connection
from cairn_store.usage import Usage, add_usage

_STATE = PREFIX + "usage-restored"


async def is_restored(connection: Connection) -> bool:
    async with connection.attempt():
        return await connection.redis.get(_STATE) == "yes"


async def restore(connection: Connection, rows: Iterable[Usage]) -> None:
    """Adds to what routers have written meanwhile. If it is cut short, call it again with the same rows."""
    async with connection.attempt():
        await connection.redis.set(_STATE, "begun")
    await add_usage(connection, [row.entry("backup", number) for number, row in enumerate(rows)])
    async with connection.attempt():
        await connection.redis.set(_STATE, "yes", xx=True)  # Not if Redis has been emptied again.
