"""Why a turn waits for more than its new tokens. Pure."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.stable_prefix import common_prefix_length
from cairn_router.editor import Draft
from cairn_router.lineage import Kin, Lineage
from cairn_router.turn import Turn
from cairn_store.requests import Cause, Detail

Whereabouts = Literal["home", "moved", "lost"]
"""Where a turn runs, beside the worker of the turn before."""

# A checkpoint stops short of its prompt's end by the template's opening of the reply.
_SLACK_TOKENS = 32


class Diagnosis(msgspec.Struct, frozen=True):
    cause: Cause
    changed: int | None = None
    """The index of the first message that the model sees otherwise than before."""
    detail: Detail | None = None
    least_cached: int = 0
    """With fewer cached tokens, a checkpoint was evicted."""
    all_cached: int | None = None
    """With this many, nothing was computed again, whatever was expected."""
    match_unit: int = 1

    def given(self, cached_tokens: int) -> "Diagnosis":
        """The prediction, corrected from the engine's count."""
        cached_tokens += _SLACK_TOKENS + self.match_unit - 1
        if cached_tokens < self.least_cached:
            return replace(self, cause="evicted", changed=None, detail=None)
        if self.all_cached and cached_tokens >= self.all_cached:
            return replace(self, cause="hit", changed=None, detail=None)
        return self


def diagnose(turn: Turn, lineage: Lineage, draft: Draft, whereabouts: Whereabouts, *, renders: bool) -> Diagnosis:
    """The first cause that applies."""
    relative, now = lineage.relative, draft.seen
    # A greeting that the model itself gave is no canned one, and the turn after it extends it.
    if now is None or not turn.chain.replies or (turn.chain.is_opening and lineage.kin is not Kin.NEXT):
        return Diagnosis("first-turn")
    if lineage.kin is Kin.NEW or relative is None or (before := relative.seen) is None:
        return Diagnosis("unknown")
    if before.settings != now.settings:
        return Diagnosis("settings-changed")
    if before.tools != now.tools:
        return Diagnosis("tools-changed")
    if before.system != now.system:
        return Diagnosis("system-changed", changed=common_prefix_length(before.system, now.system))
    if (edited := _edited(turn, lineage, before, now)) is not None:
        return Diagnosis("history-edited", changed=turn.chain.start + edited)
    if whereabouts != "home":
        return Diagnosis("worker-lost" if whereabouts == "lost" else "moved")

    stripped = [place for place in before.thoughts if place < lineage.shared_messages and place not in now.thoughts]
    # A branch goes back to an older prompt, whose reasoning the newest may have lost since.
    regained = [place for place in now.thoughts if place < lineage.shared_messages and place not in before.thoughts]
    if regained and lineage.kin is not Kin.BRANCH:
        return Diagnosis("history-edited", changed=turn.chain.start + min(regained), all_cached=relative.tokens)
    if not stripped:
        # Further back than the newest reply, all that is known is an estimate.
        return Diagnosis(
            "hit", least_cached=relative.held_tokens if lineage.kin is Kin.NEXT else lineage.shared_tokens // 2
        )
    index = turn.chain.start + min(stripped)
    later_users = sum(message["role"] == "user" for message in turn.body["messages"][index:])
    least = relative.anchor_tokens if lineage.kin is Kin.NEXT and later_users <= (turn.last_role == "user") else 0
    return Diagnosis("reasoning-stripped", index, _why_not_ahead(turn, draft, index, renders), least, relative.tokens)


def unchanged_tokens(lineage: Lineage, draft: Draft) -> int | None:
    """The tokens of the history, if the prompt starts with all that its worker was left with."""
    relative, now = lineage.relative, draft.seen
    if lineage.kin is Kin.NEXT and relative and relative.seen and now and relative.seen.thoughts == now.thoughts:
        return relative.held_tokens if relative.ahead_tokens else relative.tokens
    return None


def _edited(turn: Turn, lineage: Lineage, before: Fingerprint, now: Fingerprint) -> int | None:
    """The position of the first rewritten message. What follows the request's last reply is new, and no edit."""
    shared = lineage.shared_messages
    places = [place for place, old in before.thoughts.items() if place < shared and now.thoughts.get(place, old) != old]
    if shared < len(before.messages) and shared <= turn.chain.replies[-1]:
        places.append(shared)
    return min(places, default=None)


def _why_not_ahead(turn: Turn, draft: Draft, index: int, renders: bool) -> Detail:
    history = draft.history
    if history and history.shows(index) and history.is_sure(index) and index not in draft.capped:
        return "dropped-by-client"
    if not turn.deployment.prefill_ahead:
        return "ahead-off"
    if not renders:
        return "ahead-unsupported"
    followed_one_off = len(turn.chain.replies) == 1 and not (turn.body.get("tools") or turn.session)
    return "ahead-skipped" if followed_one_off else "ahead-late"
