"""Moving the live conversations off a worker that is going, before their next turns come.

Redis holds no prompts, so each router keeps the newest history of the conversations that it served last. A move is a
prefill-ahead job on another worker, which fetches the old one's state if it can, and computes it otherwise.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from cairn_prompt import Json
from cairn_router.ahead import Finished, PrefillAhead
from cairn_router.editor import Editor
from cairn_router.errors import ApiError
from cairn_router.fleet import Fleet
from cairn_router.lineage import Kin, Lineage
from cairn_router.planner import Planner
from cairn_router.turn import Turn
from cairn_router.worker import Worker
from cairn_store.catalog import Deployment, TeamEntry
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation
from cairn_worker.client import FAILURES
from cairn_worker.wire import CHAT_PATH, LIVE_S

log = logging.getLogger(__name__)

_MOST_KEPT_BYTES = 128 * 2**20
# What a record takes beside its text. It also bounds their number, which each poll goes through.
_RECORD_BYTES = 16 * 2**10
_MOST_AT_ONCE = 4
_POLL_S = 0.25


@dataclass(frozen=True, slots=True)
class _Kept:
    request_id: str
    team: TeamEntry
    exchange: bytes
    """The request and its reply, as JSON, which is a fraction of their size as objects."""
    conversation: Conversation
    worker: Worker
    live_until: float

    @property
    def size(self) -> int:
        return len(self.exchange) + _RECORD_BYTES


class Drain:
    def __init__(self, fleet: Fleet, planner: Planner, editor: Editor, ahead: PrefillAhead) -> None:
        self._fleet, self._planner, self._editor, self._ahead = fleet, planner, editor, ahead
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._kept_bytes = 0

    def keep(self, done: Finished) -> None:
        turn, conversation = done.turn, done.conversation
        # A server with no revision is not Cairn's, and never drains.
        if turn.one_off or turn.revision or turn.last_role == "assistant" or not done.worker.entry.revision:
            return
        self._forget(conversation.id)
        exchange = msgspec.json.encode((turn.body, done.reply))
        kept = _Kept(turn.id, turn.team, exchange, conversation, done.worker, time.monotonic() + LIVE_S)
        self._kept[conversation.id] = kept
        self._kept_bytes += kept.size
        while self._kept_bytes > _MOST_KEPT_BYTES:
            self._forget(next(iter(self._kept)))

    async def run(self) -> None:
        await asyncio.gather(*(self._keep_moving() for _ in range(_MOST_AT_ONCE)))

    async def _keep_moving(self) -> None:
        while True:
            if (due := self._take_due()) is None:
                await asyncio.sleep(_POLL_S)
                continue
            try:
                await self._move(*due)
            except (StoreUnavailable, *FAILURES) as error:
                log.warning("a conversation could not be moved off %s: %r", due[0].worker.name, error)

    def _take_due(self) -> tuple[_Kept, Deployment] | None:
        """The newest first. With nowhere to go, as in a rollout with no spare GPUs, it waits."""
        while self._kept and (oldest := next(iter(self._kept.values()))).live_until < time.monotonic():
            self._forget(oldest.conversation.id)
        for kept in reversed(self._kept.values()):
            if kept.worker.entry.state == "draining":
                with suppress(ApiError):
                    deployment = self._fleet.deployment(kept.worker.deployment.model, kept.team)
                    if self._fleet.pool(deployment, "decode"):
                        self._forget(kept.conversation.id)
                        return kept, deployment
        return None

    def _forget(self, conversation_id: str) -> None:
        if kept := self._kept.pop(conversation_id, None):
            self._kept_bytes -= kept.size

    async def _move(self, kept: _Kept, deployment: Deployment) -> None:
        body, reply = msgspec.json.decode(kept.exchange)

        def turn_of(messages: list[Json]) -> Turn:
            return Turn.read(kept.request_id, CHAT_PATH, {}, body | {"messages": messages}, kept.team, deployment)

        whole = turn_of(body["messages"])
        self._ahead.withdraw(kept.conversation.id)
        if (home := await self._planner.rehome(whole, kept.conversation)) is None:
            return
        worker, conversation = home
        histories = [(whole, reply)]
        users = [index for index, message in enumerate(body["messages"]) if message["role"] == "user"]
        if users and reply.get("tool_calls") and self._planner.peer_urls(conversation, worker):
            # When the tool loop ends and its reasoning is stripped, the conversation resumes from its user message.
            histories.insert(0, (turn_of(body["messages"][: users[-1] + 1]), {"role": "assistant", "content": "."}))
        lineage = Lineage(Kin.NEXT, conversation.id, conversation, conversation.tokens)
        for turn, answer in histories:
            async with worker.vitals.waits.patiently():
                draft = await self._editor.draft(turn, lineage, worker)
            await self._ahead.at_once(done := Finished(turn, draft, answer, conversation, worker, one_off=False))
        log.info("a conversation has moved from %s to %s", kept.worker.name, worker.name)
        if conversation.id not in self._kept:
            self.keep(done)
