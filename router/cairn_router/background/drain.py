"""Moving the live conversations off a worker that is going, before their next turns come.

A move is a prefill-ahead job on another worker, which fetches the old one's state if it can, and computes it otherwise.
"""

import asyncio
import logging
from collections import Counter

from msgspec.structs import replace

from cairn_engines.client import FAILURES
from cairn_engines.wire import LIVE_S
from cairn_router.background.prefill_ahead import PrefillAhead
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.recent import CompletedTurn, RecentTurns
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.catalog import Deployment
from cairn_store.connection import StoreUnavailable

log = logging.getLogger(__name__)

_MAX_AT_ONCE = 4
"""For each model, so that one whose workers are slow holds up no other."""
_POLL_S = 0.25


class Drain:
    def __init__(
        self, fleet: Fleet, recent: RecentTurns, scheduler: Scheduler, editor: HistoryEditor, ahead: PrefillAhead
    ) -> None:
        self._fleet, self._recent, self._scheduler, self._editor, self._ahead = fleet, recent, scheduler, editor, ahead

    async def run(self) -> None:
        moves: dict[asyncio.Task[None], str] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                moves = {task: model for task, model in moves.items() if not task.done()}
                if completed := self._take_due(Counter(moves.values())):
                    moves[group.create_task(self._try_moving(completed))] = completed.turn.deployment.model
                elif moves:
                    await asyncio.wait(moves, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(_POLL_S)

    def _take_due(self, moving: Counter[str]) -> CompletedTurn | None:
        """With nowhere to go, as in a rollout with no spare GPUs, a conversation waits."""
        stuck: set[tuple[str, ...]] = set()  # Thousands may wait alike, and this runs four times a second.
        for completed in self._recent.live():
            turn, entry = completed.turn, completed.worker.entry
            if entry.state != "draining" or turn.pinned or moving[turn.deployment.model] >= _MAX_AT_ONCE:
                continue
            if (case := (turn.deployment.token, turn.model, turn.team.name, entry.revision)) in stuck:
                continue
            if moved := self._with_somewhere_to_go(turn, entry.revision):
                self._recent.forget(completed.conversation.id)
                return replace(completed, turn=moved)
            stuck.add(case)
        return None

    def _with_somewhere_to_go(self, turn: Turn, own_revision: str) -> Turn | None:
        if deployment := self._fleet.deployment_now(turn.deployment, turn.model, turn.team):
            revision = self._revision_for(deployment, own_revision)
            if self._fleet.pool(deployment, "home", revision):
                return replace(turn, deployment=deployment, revision=revision)
        return None

    def _revision_for(self, deployment: Deployment, own: str) -> str | None:
        """Beside a canary, a conversation keeps to its revision while that has workers."""
        if not (canary := deployment.canary):
            return None
        return own if own == canary.revision and self._fleet.pool(deployment, "home", own) else canary.stable

    async def _try_moving(self, completed: CompletedTurn) -> None:
        try:
            async with asyncio.timeout(LIVE_S):
                await self._move(completed)
        except (StoreUnavailable, *FAILURES) as error:
            log.warning("a conversation could not be moved off %s: %r", completed.worker.name, error)
        except Exception:  # It must not end the router.
            log.exception("a conversation could not be moved off %s", completed.worker.name)

    async def _move(self, completed: CompletedTurn) -> None:
        if (target := await self._scheduler.relocate(completed.turn, completed.conversation)) is None:
            return
        worker, conversation = target
        moved = replace(completed, worker=worker, conversation=conversation)
        fetches = self._scheduler.peer_urls(conversation, worker)
        if fetches and completed.reply.get("tool_calls") and (asked := _up_to_its_user_message(completed.turn)):
            # When the tool loop ends and its reasoning is stripped, the conversation resumes from there.
            await self._prefill_on_target(replace(moved, turn=asked, reply={"role": "assistant", "content": "."}))
        await self._prefill_on_target(moved)
        log.info("a conversation has moved from %s to %s", completed.worker.name, worker.name)
        if conversation.id not in self._recent:
            self._recent.keep(moved)

    async def _prefill_on_target(self, moved: CompletedTurn) -> None:
        """The history is edited afresh, as another revision may have another template."""
        conversation, worker = moved.conversation, moved.worker
        match = Match(Relation.NEXT, conversation.id, conversation, conversation.tokens)
        async with worker.health.pending.unless_hung():
            prepared = await self._editor.prepare(moved.turn, match, worker)
        await self._ahead.run_now(replace(moved, prepared=prepared))


def _up_to_its_user_message(turn: Turn) -> Turn | None:
    messages = turn.body["messages"]
    if not (ends := [index + 1 for index, message in enumerate(messages) if message["role"] == "user"]):
        return None
    return turn.with_fields(messages=messages[: ends[-1]])
