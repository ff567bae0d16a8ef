"""Prefill ahead: computing what the next turn will start with, while the person reads."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from functools import partial

from cairn_prompt import Json
from cairn_router.engines.engine import Order
from cairn_router.fleet import Worker
from cairn_router.planner import Planner
from cairn_router.turn import Turn
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation, Conversations
from cairn_worker.client import FAILURES
from cairn_worker.wire import Plan

log = logging.getLogger(__name__)

# A job after a tool call only mends a reply that tokenises differently as history. It would delay the
# result of a quick tool, and could not finish before it.
_TOOL_GRACE_S = 0.5
_POLL_S = 0.02
_REASONING_FIELDS = ("reasoning_content", "reasoning")


class PrefillAhead:
    def __init__(self, planner: Planner, conversations: Conversations) -> None:
        self._planner, self._conversations = planner, conversations
        self._jobs: set[asyncio.Task[None]] = set()
        self._put_off: dict[str, asyncio.Task[None]] = {}
        # One job at a time on a worker, so that jobs never take all of its slots.
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def schedule(self, turn: Turn, reply: Json, conversation: Conversation, worker: Worker) -> None:
        if not turn.deployment.prefill_ahead or turn.one_off or turn.body["messages"][-1]["role"] == "assistant":
            return
        self.withdraw(conversation.id)
        job = asyncio.create_task(self._run(turn, reply, conversation, worker))
        self._put_off[conversation.id] = job
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)

    def withdraw(self, conversation_id: str) -> None:
        """The next turn has come. A job that is already running goes on, for that turn to join."""
        if job := self._put_off.pop(conversation_id, None):
            job.cancel()

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()

    async def _run(self, turn: Turn, reply: Json, conversation: Conversation, worker: Worker) -> None:
        await asyncio.sleep(_TOOL_GRACE_S if reply.get("tool_calls") else 0)
        async with self._queues[worker.name]:
            while worker.busy:
                await asyncio.sleep(_POLL_S)
            del self._put_off[conversation.id]
            with suppress(StoreUnavailable):
                await self._prefill(turn, reply, conversation, worker)

    async def _prefill(self, turn: Turn, reply: Json, conversation: Conversation, worker: Worker) -> None:
        # The next turn may have gone through another router.
        if not worker.ready or not await self._conversations.awaits_next_turn(conversation):
            return
        _, handover = self._planner.offer_prefill(turn.deployment, worker)
        plan = Plan(turn.team, conversation.id, self._planner.peer_urls(conversation, worker), handover)
        history = turn.body | {"messages": [*turn.body["messages"], _as_echoed(turn, reply)]}
        reached = partial(self._conversations.note_ahead, conversation)
        try:
            await worker.engine.prefill_ahead(Order(turn.path, history, plan, resumes=True), reached)
        except FAILURES as error:
            log.warning("prefill ahead on %s failed: %r", worker.name, error)
        finally:
            await self._conversations.note_ahead(conversation, None)


def _as_echoed(turn: Turn, reply: Json) -> Json:
    """A client that sent no reasoning back so far will not send this reply's."""
    earlier = turn.earlier_replies
    if earlier and not any(message.get(name) for message in earlier for name in _REASONING_FIELDS):
        return {name: value for name, value in reply.items() if name not in _REASONING_FIELDS}
    return reply
