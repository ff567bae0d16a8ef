"""The time between a reply and its conversation's next turn: how long each tool takes, and who sends a turn. Pure."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from msgspec.structs import replace

from cairn_prompt import Json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.canonical import digest
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match
from cairn_router.conversation.turn import Turn

_TOOL, _ANSWER = "tool ", "answer "
ANYTHING = "anything"
"""Names all of a team's gaps, for a reply that is yet to come."""
_MAX_HOLD_S = 60
_MIN_SAMPLES, _MAX_SAMPLES, _MAX_KINDS = 8, 32, 256
_GUESS_FOR_TOOL_S = 10
# The gap of a reply that no turn has followed within the longest hold.
_NEVER_S = 3600
_MAX_AWAITED = 128
# No person reads an answer and types a line sooner, nor opens a conversation with more than about a page.
_MIN_PERSON_S, _MAX_TYPED_TOKENS = 2, 1000
# The next gap may be a little longer than any so far.
_MARGIN, _MARGIN_S = 1.25, 0.25


def awaited_after(turn: Turn, reply: Json) -> str:
    """Names what follows a reply: a tool of this team's, or whoever reads the answers to this system prompt."""
    if calls := reply.get("tool_calls"):
        return _TOOL + digest(text_of((calls[0].get("function") or {}).get("name")).encode())[:12]
    return _ANSWER + turn.chain.system.digest[:12]


def best_hold_s(gaps: Sequence[float], limit_s: float) -> float:
    """The hold that would have gained most. A turn that came within it saved `limit_s`, and its length is a cost."""

    def gain_s(hold_s: float) -> float:
        return sum(limit_s - gap if gap <= hold_s else -hold_s for gap in gaps)

    holds = (min(gap * _MARGIN + _MARGIN_S, limit_s, _MAX_HOLD_S) for gap in gaps)
    # In a tie, no hold goes first, and then the one with the widest margin.
    return max([0, *sorted(holds, reverse=True)], key=gain_s)


def _is_toolless_agent(turn: Turn, gaps: Sequence[float]) -> bool:
    """It sends its tools' results as user messages, and some of those come too soon for a person."""
    return not turn.body.get("tools") and any(gap_s < _MIN_PERSON_S for gap_s in gaps)


@dataclass
class _Kind:
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))
    awaited_since: deque[float] = field(default_factory=deque)
    """Of the replies that outnumber the turns. A turn may come to another router, so it stands for any reply's."""


class Gaps:
    """Each router learns from the turns that it sees."""

    def __init__(self) -> None:
        self._teams: defaultdict[str, dict[str, _Kind]] = defaultdict(dict)

    def note_reply(self, team: str, awaited: str, now: float) -> None:
        """Some calls are only a way to get JSON, and no result ever follows them."""
        kind = self._use(team, awaited)
        # One at a time, so that a batch that was stopped does not undo all that has been learned.
        if kind.awaited_since and kind.awaited_since[0] < now - _MAX_HOLD_S:
            kind.awaited_since.popleft()
            kind.gaps.append(_NEVER_S)
        if len(kind.awaited_since) < _MAX_AWAITED:
            kind.awaited_since.append(now)

    def note_arrival(self, turn: Turn, match: Match) -> Match:
        """Learns from the turn's gap, and says in its match whether a person sent it."""
        previous, team = match.goes_on_from, turn.team.caller
        if previous is None or not previous.awaited:
            typed = (turn.chain.tip.size - turn.chain.system.size) // BYTES_PER_TOKEN <= _MAX_TYPED_TOKENS
            by_person = typed and not _is_toolless_agent(turn, self._gaps(team, awaited_after(turn, {})))
            return replace(match, by_person=by_person, attended=by_person)
        gap_s = max(0, turn.time - previous.ended_at)
        for kind in (self._use(team, ANYTHING), self._use(team, previous.awaited)):
            kind.gaps.append(gap_s)
            if kind.awaited_since:
                kind.awaited_since.popleft()
        if previous.awaited.startswith(_TOOL):
            return replace(match, attended=previous.attended)
        by_person = gap_s >= _MIN_PERSON_S and not _is_toolless_agent(turn, self._gaps(team, previous.awaited))
        return replace(match, by_person=by_person, attended=by_person)

    def hold_s(self, team: str, awaited: str, limit_s: float) -> float:
        """How long to keep a conversation's room after a reply."""
        gaps = self._gaps(team, awaited)
        hold_s = best_hold_s(gaps, limit_s)
        if len(gaps) < _MIN_SAMPLES:
            hold_s = max(hold_s, _GUESS_FOR_TOOL_S if awaited.startswith(_TOOL) else _MIN_PERSON_S)
        return min(hold_s, limit_s)

    def usual_s(self, team: str, awaited: str) -> float:
        """0 until there has been such a gap."""
        return median(self._gaps(team, awaited) or [0])

    def _gaps(self, team: str, awaited: str) -> Sequence[float]:
        return kind.gaps if (kind := self._teams[team].get(awaited)) else ()

    def _use(self, team: str, awaited: str) -> _Kind:
        kinds = self._teams[team]
        kind = kinds.pop(awaited, _Kind())
        if len(kinds) >= _MAX_KINDS:
            # The oldest of the more numerous sort goes, so that neither can crowd the other out.
            known, new = ([name for name, one in kinds.items() if bool(one.gaps) is has] for has in (True, False))
            del kinds[max(new, known, key=len)[0]]
        kinds[awaited] = kind
        return kind
