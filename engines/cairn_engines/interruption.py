"""Ending a block of work early, when something outside it happens."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


@asynccontextmanager
async def interrupted_if(happens: Callable[[], Awaitable[bool]], error: type[Exception]) -> AsyncIterator[None]:
    """If `happens` returns True while the block runs, the block is cancelled and raises `error`."""

    async def watch() -> None:
        if await happens():
            block.reschedule(0)

    try:
        async with asyncio.timeout(None) as block:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if block.expired():
            raise error from None
        raise
