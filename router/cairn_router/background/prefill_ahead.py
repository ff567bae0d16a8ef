"""Prefill ahead: computing what the next turn will start with, while the person reads."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial

from msgspec.structs import replace

from cairn_engines.adapter import EngineRequest
from cairn_engines.client import FAILURES
from cairn_engines.wire import LIVE_S, Plan, PrefillResult
from cairn_router.conversation.editor import HistoryEditor, Prepared
from cairn_router.conversation.recent import CompletedTurn
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling.admission import Admission
from cairn_router.scheduling.scheduler import Scheduler
from cairn_router.telemetry.metrics import count_ahead
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation, Conversations

log = logging.getLogger(__name__)

# A job that a tool's result seldom needs waits this long, so as not to delay a quick tool.
_TOOL_GRACE_S = 0.5
_POLL_S = 0.02


class PrefillAhead:
    def __init__(
        self, scheduler: Scheduler, admission: Admission, editor: HistoryEditor, conversations: Conversations
    ) -> None:
        self._admission = admission
        self._scheduler, self._editor, self._conversations = scheduler, editor, conversations
        self._jobs: set[asyncio.Task[None]] = set()
        # Each conversation's jobs that its next turn cancels.
        self._deferred: dict[str, asyncio.Task[None]] = {}
        self._in_loop: dict[str, asyncio.Task[None]] = {}
        # One job at a time on a worker, so that jobs never take all of its slots.
        self._running: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Deferred jobs wait on this lock and not the one above, so that they do not hold up a drain.
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def schedule(self, completed: CompletedTurn) -> None:
        """Only for a turn that `RecentTurns` has kept, which bounds waiting jobs and withdraws an older one."""
        conversation, worker = completed.conversation, completed.worker
        if not (completed.turn.deployment.prefill_ahead and worker.engine.renderer):
            return
        self._deferred[conversation.id] = self._start(self._for_next_turn(completed))
        in_loop = completed.reply.get("tool_calls") and completed.turn.last_role == "tool"
        # Only a cache of blocks holds a conversation in two forms. A batch job has no user's turn to come.
        if in_loop and conversation.attended and worker.status.cache_tokens:
            self._in_loop[conversation.id] = self._start(self._for_turn_after_loop(completed))

    async def run_now(self, completed: CompletedTurn) -> None:
        """For a conversation that is moving, whose old worker will not wait for the new one to be idle."""
        async with self._running[completed.worker.name]:
            await self._prefill(completed)

    def withdraw(self, conversation_id: str) -> None:
        """A job for the next turn that is already running goes on, for that turn to join."""
        for jobs in (self._deferred, self._in_loop):
            if job := jobs.pop(conversation_id, None):
                job.cancel()

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        job = asyncio.create_task(work)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    async def _for_next_turn(self, completed: CompletedTurn) -> None:
        conversation, worker = completed.conversation, completed.worker
        await asyncio.sleep(_TOOL_GRACE_S if _seldom_needs_job(completed) else 0)
        async with self._when_idle(worker) as is_due:
            del self._deferred[conversation.id]
            if is_due:
                await self._prefill(completed)

    async def _for_turn_after_loop(self, completed: CompletedTurn) -> None:
        """While a tool runs, computes the loop so far without its reasoning, so that its end leaves little to do."""
        turn, conversation, worker = completed.turn, completed.conversation, completed.worker
        await asyncio.sleep(_TOOL_GRACE_S)
        async with self._when_idle(worker) as is_due, worker.health.pending.unless_hung():
            # No hold counts this second form, so the cache must have room for every conversation twice.
            if not (is_due and await self._admission.has_spare_room(turn, conversation, worker, copies=2)):
                return
            following = await self._editor.following(turn, completed.prepared, completed.reply, worker, after_loop=True)
            if not _same_reasoning(conversation, following):
                request = replace(self._request(completed, following), after_loop=True)
                result = await worker.engine.prefill_ahead(
                    request, lambda _: self._conversations.awaits_next_turn(conversation)
                )
                count_ahead(turn.deployment.model, result.computed)

    @asynccontextmanager
    async def _when_idle(self, worker: Worker) -> AsyncIterator[bool]:
        """Around a job, which has the worker to itself. Enters with False once a job there is of no more use."""
        live_until = time.monotonic() + LIVE_S

        def is_wanted() -> bool:
            """A worker that has gone may look busy for ever, and each job holds a whole history."""
            return worker.listed and worker.ready and time.monotonic() < live_until

        async with self._queues[worker.name]:
            while worker.busy and is_wanted():
                await asyncio.sleep(_POLL_S)
            async with self._running[worker.name]:
                try:
                    yield is_wanted() and worker.entry.state != "draining"
                except (StoreUnavailable, *FAILURES) as error:
                    log.warning("prefill ahead on %s failed: %r", worker.name, error)

    async def _prefill(self, completed: CompletedTurn) -> None:
        turn, conversation, worker = completed.turn, completed.conversation, completed.worker
        # The next turn may have gone through another router.
        if not (worker.ready and worker.engine.renderer and await self._conversations.awaits_next_turn(conversation)):
            return
        on_progress = partial(self._conversations.note_ahead, conversation)
        seen, result = None, PrefillResult()
        try:
            # The job holds a whole history, and a worker can answer its probes and nothing else.
            async with asyncio.timeout(LIVE_S), worker.health.pending.unless_hung():
                following = await self._editor.following(turn, completed.prepared, completed.reply, worker)
                outdated = (
                    0 if _same_reasoning(conversation, following) else conversation.tokens - conversation.anchor_tokens
                )
                if await self._admission.has_spare_room(turn, conversation, worker, outdated_tokens=outdated):
                    result = await worker.engine.prefill_ahead(self._request(completed, following), on_progress)
                    seen = following.seen
        finally:
            count_ahead(turn.deployment.model, result.computed)
            if result.computed:
                conversation = replace(conversation, written_tokens=worker.status.written_tokens)
            await self._conversations.end_ahead(
                conversation, seen, result.tokens, result.computed + result.computed_in_loop
            )

    def _request(self, completed: CompletedTurn, following: Prepared) -> EngineRequest:
        turn, conversation, worker = completed.turn, completed.conversation, completed.worker
        _, handover = self._scheduler.offer_prefill(turn.deployment, worker)
        peers = self._scheduler.peer_urls(conversation, worker)
        plan = Plan(turn.scope.tenant, conversation.id, peers, handover, one_off=completed.one_off, request_id=turn.id)
        kept = conversation.tokens if worker.status.keeps_replies else conversation.held_tokens
        held = kept if _same_reasoning(conversation, following) else conversation.anchor_tokens
        return EngineRequest(
            turn.path,
            following.request,
            plan,
            resumes=True,
            ttl_s=turn.deployment.ttl_s,
            held_tokens=held,
            lora=turn.lora,
        )


def _seldom_needs_job(completed: CompletedTurn) -> bool:
    """A program goes on from what the engine holds, unless the reply tokenises differently as history.

    An agent with no tools sends its results as user messages, at which a template may drop reasoning.
    """
    conversation = completed.conversation
    is_plain_agent = not conversation.attended and not (conversation.seen and conversation.seen.thoughts)
    return completed.worker.status.keeps_replies and (bool(completed.reply.get("tool_calls")) or is_plain_agent)


def _same_reasoning(conversation: Conversation, following: Prepared) -> bool:
    before, after = conversation.seen, following.seen
    return bool(before and after and before.thoughts == after.thoughts)
