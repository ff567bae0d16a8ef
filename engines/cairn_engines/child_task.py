"""Work that a health probe starts, and that may outlast the probe but not the worker's watch."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def child_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """It is cancelled when the current task ends. A server that has left could otherwise hold its call for ever."""
    parent, child = asyncio.current_task(), asyncio.create_task(work)
    assert parent is not None

    def cancel(_: object) -> None:
        child.cancel()

    parent.add_done_callback(cancel)
    child.add_done_callback(lambda _: parent.remove_done_callback(cancel))
    return child
