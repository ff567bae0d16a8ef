"""Work that outlives its request, and so its team's budget of memory."""

import asyncio
from collections.abc import Coroutine

from cairn_prompt.bounded_json import memory_bytes

MAX_BYTES = 64 * 2**20
_TASK_BYTES = 32 * 2**10


class Detached:
    """All that waits for one server."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Task[None], int] = {}

    @property
    def is_full(self) -> bool:
        """Nothing that could leave more should be begun. What has been begun must be seen to its end."""
        return sum(self._sizes.values()) > MAX_BYTES

    def start(self, work: Coroutine[None, None, None], sent: object) -> None:
        task = asyncio.create_task(work)
        self._sizes[task] = _TASK_BYTES + 2 * memory_bytes(sent)  # It is held both parsed and encoded.
        task.add_done_callback(self._sizes.pop)
