"""Finding a turn's conversation in Redis, and recording where its KV cache is afterwards."""

import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from cairn_prompt import Json
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.gaps import awaited_after
from cairn_router.conversation.matching import (
    Match,
    Relation,
    common_starts,
    match_turn,
    names_to_drop,
    names_to_look_up,
)
from cairn_router.conversation.turn import Choice, Turn
from cairn_router.fleet.worker import Worker
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation, Conversations

_MAX_HELPERS = 2


class ConversationTracker:
    def __init__(self, conversations: Conversations, clock: Callable[[], float] = time.time) -> None:
        self._conversations, self._clock = conversations, clock

    async def recognise(self, turn: Turn) -> Match:
        if turn.cold:
            return match_turn(turn, None)
        try:
            return match_turn(turn, await self._conversations.find(names_to_look_up(turn)))
        except StoreUnavailable:
            return match_turn(turn, None)

    async def record(
        self,
        turn: Turn,
        match: Match,
        prepared: Prepared,
        worker: Worker,
        prefill: Worker | None,
        usage: Json,
        answers: list[Choice],
        *,
        expects_another_turn: bool = True,
    ) -> Conversation | None:
        """None if nothing was recorded."""
        if turn.cold:
            return None
        chain, seen = turn.chain, prepared.seen
        starts = common_starts(chain.links[match.shared_messages :]) if match.relation is Relation.NEW else ()
        names = [link.digest for link in (chain.tip, chain.system, *starts)]
        if seen and len(answers) == 1:
            chain = answers[0].chain
            seen = seen.after(answers[0].stored, chain)
            names += [chain.tip.digest, chain.reply_name(len(turn.chain.links))]
            names += () if turn.chain.replies else chain.opening_names()
        prompt_tokens = usage.get("prompt_tokens") or 0
        anchor_tokens = match.previous.anchor_tokens if match.previous and match.relation is Relation.NEXT else 0
        conversation = Conversation(
            id=match.conversation,
            worker=worker.name,
            boot=worker.boot,
            written_tokens=worker.status.written_tokens,
            helpers=_helpers_after(match.previous, worker, prefill),
            head=chain.system.digest,
            asked=turn.chain.tip.digest,
            tip=chain.tip.digest,
            size=chain.tip.size,
            seen=seen,
            tokens=usage.get("total_tokens") or 0,
            held_tokens=prompt_tokens,
            anchor_tokens=prompt_tokens if turn.last_role == "user" else anchor_tokens,
            aside_until=match.aside_until,
            opening=match.opening,
            ahead_skipped=not expects_another_turn,
            ended_at=self._clock(),
            awaited=awaited_after(turn, answers[0].message if answers else {}),
            attended=match.attended,
        )
        try:
            await self._conversations.save(
                turn.team.name, conversation, names, turn.deployment.ttl_s, names_to_drop(turn)
            )
        except StoreUnavailable:
            return None
        return conversation

    async def record_left(self, turn: Turn, match: Match, worker: Worker, prefill: Worker | None) -> None:
        """Its client has left, and may send it again. That request should find what this one has computed."""
        chain, names = turn.chain, []
        if turn.cold or match.relation is Relation.BRANCH:
            return  # A branch is found as it was this time, through the conversation that it came from.
        if (before := _continued(match)) is None:
            before = Conversation(
                match.conversation, worker.name, chain.tip.digest, head=chain.system.digest, opening=match.opening
            )
            names.append(chain.tip.digest)
        record = replace(moved_to(worker, before), prefilling=prefill.name if prefill else "")
        with suppress(StoreUnavailable):
            await self._conversations.save(turn.team.name, record, names, turn.deployment.ttl_s, if_running=turn.id)

    async def record_unserved(self, turn: Turn, match: Match, worker: Worker) -> None:
        """Undoes its placement on this worker, so that its conversation is as it was before."""
        before = _continued(match)
        with suppress(StoreUnavailable):
            if before is None or before.worker != worker.name:
                await self._conversations.remove_from_live(match.conversation, worker.name)
            if before:
                await self._conversations.save(turn.team.name, before, (), turn.deployment.ttl_s, if_running=turn.id)


def _continued(match: Match) -> Conversation | None:
    """The record that the turn replaces, as it was found."""
    previous = match.previous
    return replace(previous, ahead=None) if previous and previous.id == match.conversation else None


def moved_to(worker: Worker, conversation: Conversation) -> Conversation:
    return replace(
        conversation,
        worker=worker.name,
        boot=worker.boot,
        written_tokens=worker.status.written_tokens,
        helpers=_helpers_after(conversation, worker, None),
    )


def _helpers_after(before: Conversation | None, worker: Worker, prefill: Worker | None) -> str:
    """The other workers that may hold some of a conversation's KV cache, once it has run on these."""
    earlier = ([prefill.name] if prefill else []) + (holders(before) if before else [])
    return " ".join([name for name in dict.fromkeys(earlier) if name != worker.name][:_MAX_HELPERS])


def holders(conversation: Conversation) -> list[str]:
    return [conversation.worker, *conversation.helpers.split()]
