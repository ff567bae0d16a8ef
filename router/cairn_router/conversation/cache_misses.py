"""Why a turn waits for more than its new tokens. Pure."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.stable_prefix import common_prefix_length
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_store.conversations import Conversation
from cairn_store.requests import Cause, Detail

Affinity = Literal["same", "moved", "evicted", "lost"]
"""A turn runs on the worker of the turn before, or on another: by choice, since that has evicted it, or is gone."""

# A checkpoint stops short of its prompt's end by the template's opening of the reply.
_SLACK_TOKENS = 32
# New tokens are estimated from bytes, and text can be so many times as dense as the estimate takes it to be.
_MAX_ESTIMATE_ERROR = 2


class Diagnosis(msgspec.Struct, frozen=True):
    cause: Cause
    changed: int | None = None
    """The index of the first message that the model sees otherwise than before."""
    detail: Detail | None = None
    min_cached: int = 0
    """If the engine reports fewer cached tokens than this, it evicted some."""
    all_cached: int | None = None
    """If it reports this many, nothing was computed again, whatever was predicted."""
    new_bytes: tuple[int, int] | None = None
    """Where `all_cached` is not known: how many of the request's bytes are new, and how many it has."""
    match_unit: int = 1

    def given(self, cached_tokens: int, prompt_tokens: int | None = None) -> "Diagnosis":
        """The prediction, corrected from the engine's counts."""
        cached_tokens += _SLACK_TOKENS + self.match_unit - 1
        if cached_tokens < max(self.min_cached, self._old_tokens(prompt_tokens or 0)):
            return replace(self, cause="evicted", changed=None, detail=None)
        if self.all_cached and cached_tokens >= self.all_cached:
            return replace(self, cause="hit", changed=None, detail=None)
        if self.all_cached and self.cause == "hit":
            return replace(self, cause="reply-recomputed")
        return self

    def _old_tokens(self, prompt_tokens: int) -> float:
        """The fewest of the prompt's tokens that can have been seen before."""
        if self.new_bytes is None:
            return 0
        new, whole = self.new_bytes
        return prompt_tokens - _MAX_ESTIMATE_ERROR * new * max(prompt_tokens / whole, 1 / BYTES_PER_TOKEN)


def diagnose(turn: Turn, match: Match, prepared: Prepared, affinity: Affinity, *, renders: bool) -> Diagnosis:
    """The first cause that applies."""
    previous, now = match.previous, prepared.seen
    before = previous.seen if previous else None
    # A greeting that the model itself gave is no canned one, and the turn after it extends it.
    extends = match.relation is Relation.NEXT and before is not None
    if now is None or not turn.chain.replies or (turn.chain.is_opening and not extends):
        return Diagnosis("first-turn")
    if match.relation is Relation.NEW or previous is None or before is None:
        return Diagnosis("unknown")
    if before.settings != now.settings:
        return Diagnosis("settings-changed")
    if before.tools != now.tools:
        return Diagnosis("tools-changed")
    if before.system != now.system:
        return Diagnosis("system-changed", changed=common_prefix_length(before.system, now.system))
    if (edited := _edited(turn, match, before, now)) is not None:
        return Diagnosis("history-edited", changed=turn.chain.start + edited)
    if affinity != "same":
        return Diagnosis("worker-lost" if affinity == "lost" else affinity)

    stripped = [place for place in before.thoughts if place < match.shared_messages and place not in now.thoughts]
    # A branch goes back to an older prompt, whose reasoning the newest may have lost since.
    regained = [place for place in now.thoughts if place < match.shared_messages and place not in before.thoughts]
    if regained and match.relation is not Relation.BRANCH:
        return Diagnosis("history-edited", changed=turn.chain.start + min(regained), all_cached=previous.tokens)
    if not stripped and (unchanged := unchanged_tokens(match, prepared)):
        return Diagnosis("hit", min_cached=previous.held_tokens, all_cached=unchanged)
    if not stripped:
        # Further back than the newest reply, all that is known is an estimate.
        chain = turn.chain
        new_bytes = chain.tip.size - (chain.system, *chain.links)[match.shared_messages].size
        return Diagnosis("hit", min_cached=match.shared_tokens // 2, new_bytes=(new_bytes, chain.tip.size))
    index = turn.chain.start + min(stripped)
    later_users = sum(message["role"] == "user" for message in turn.body["messages"][index:])
    min_cached = (
        previous.anchor_tokens if match.relation is Relation.NEXT and later_users <= (turn.last_role == "user") else 0
    )
    detail = "dropped-by-client" if _was_dropped(prepared, index) else _why_not_ahead(turn, previous, renders)
    return Diagnosis("reasoning-stripped", index, detail, min_cached, previous.tokens)


def unchanged_tokens(match: Match, prepared: Prepared) -> int | None:
    """The tokens of the history, if the prompt starts with all that its worker was left with."""
    previous, now = match.previous, prepared.seen
    if (
        match.relation is Relation.NEXT
        and previous
        and previous.seen
        and now
        and previous.seen.thoughts == now.thoughts
    ):
        return previous.held_tokens if previous.ahead_tokens else previous.tokens
    return None


def _edited(turn: Turn, match: Match, before: Fingerprint, now: Fingerprint) -> int | None:
    """The position of the first rewritten message. What follows the request's last reply is new, and no edit."""
    shared = match.shared_messages
    places = [place for place, old in before.thoughts.items() if place < shared and now.thoughts.get(place, old) != old]
    if shared < len(before.messages) and shared <= turn.chain.replies[-1]:
        places.append(shared)
    return min(places, default=None)


def _was_dropped(prepared: Prepared, index: int) -> bool:
    history = prepared.history
    return bool(history and history.shows(index) and history.is_sure(index) and index not in prepared.capped)


def _why_not_ahead(turn: Turn, previous: Conversation, renders: bool) -> Detail:
    if not turn.deployment.prefill_ahead:
        return "ahead-off"
    if not renders:
        return "ahead-unsupported"
    return "ahead-skipped" if previous.ahead_skipped else "ahead-late"
