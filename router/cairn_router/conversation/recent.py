"""The newest turn of each live conversation that this router has served, within a bound on memory.

Redis holds no prompts, so prefill ahead and drains work from these.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from cairn_engines.wire import LIVE_S
from cairn_prompt import Json
from cairn_prompt.bounded_json import memory_bytes
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_store.conversations import Conversation

_MAX_BYTES = 128 * 2**20
# The memory that a turn takes beside its text. The first figure also bounds the number of turns.
_TURN_BYTES, _MESSAGE_BYTES = 16 * 2**10, 300


class CompletedTurn(msgspec.Struct, frozen=True):
    """A turn, and how it ended."""

    turn: Turn
    prepared: Prepared
    reply: Json
    conversation: Conversation
    worker: Worker
    one_off: bool


class _Kept(msgspec.Struct, frozen=True):
    completed: CompletedTurn
    size: int
    live_until: float


class RecentTurns:
    def __init__(self, on_forget: Callable[[str], None], max_bytes: int = _MAX_BYTES) -> None:
        """`on_forget` gets a conversation's id, and must let go of its turn."""
        self._on_forget, self._max_bytes = on_forget, max_bytes
        self._kept: dict[str, _Kept] = {}
        self._team_bytes: Counter[str] = Counter()

    def keep(self, completed: CompletedTurn) -> CompletedTurn | None:
        """Returns it as kept, if it is. To make room, the team that holds the most loses its oldest."""
        # Each catalog has a list of workers of its own, and later work goes by the newest.
        turn = replace(completed.turn, deployment=replace(completed.turn.deployment, workers=()))
        completed = replace(completed, turn=turn)
        self.forget(completed.conversation.id)
        if completed.conversation.ahead_skipped or turn.last_role == "assistant":
            return None
        size = _TURN_BYTES + _MESSAGE_BYTES * len(turn.chain.links) + turn.memory_bytes
        size += completed.prepared.added_bytes + memory_bytes(completed.reply)
        if size > self._max_bytes:
            return None
        self._kept[completed.conversation.id] = _Kept(completed, size, time.monotonic() + LIVE_S)
        self._team_bytes[turn.team.caller] += size
        while self._team_bytes.total() > self._max_bytes:
            [(team, _)] = self._team_bytes.most_common(1)
            self.forget(next(name for name, kept in self._kept.items() if kept.completed.turn.team.caller == team))
        return completed if completed.conversation.id in self else None

    def forget(self, conversation_id: str) -> None:
        if kept := self._kept.pop(conversation_id, None):
            self._team_bytes[kept.completed.turn.team.caller] -= kept.size
            self._on_forget(conversation_id)

    def __contains__(self, conversation_id: str) -> bool:
        return conversation_id in self._kept

    def live(self) -> Iterator[CompletedTurn]:
        """The newest first."""
        while self._kept and (oldest := next(iter(self._kept.values()))).live_until < time.monotonic():
            self.forget(oldest.completed.conversation.id)
        return (kept.completed for kept in reversed(self._kept.values()))
