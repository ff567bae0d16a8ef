"""Whether a second turn is likely, after a first that has no tools and no session to show it.

The answer is learned from the caller's own traffic: from requests with the same system prompt or, until there are
enough of those, from all of the team's requests to the model.
"""

from contextlib import suppress

from cairn_prompt.canonical import digest
from cairn_router.conversation.matching import Match
from cairn_router.conversation.turn import Turn
from cairn_store.connection import StoreUnavailable
from cairn_store.follow_ups import FollowUpCounts, FollowUps

# Prefill ahead runs only on an idle worker, and computes little more than the reply, so it is worth a long shot.
_FIRST_TURNS_PER_FOLLOW_UP = 8


def is_likely(of_prompt: FollowUpCounts, of_team: FollowUpCounts) -> bool:
    """A caller that is new gets the benefit of the doubt."""
    tally = of_prompt if of_prompt.follow_ups or of_prompt.first_turns >= _FIRST_TURNS_PER_FOLLOW_UP else of_team
    return tally.first_turns < (tally.follow_ups + 1) * _FIRST_TURNS_PER_FOLLOW_UP


async def expects_another_turn(follow_ups: FollowUps, turn: Turn, match: Match) -> bool:
    """It also counts this turn, so call it once, when the turn has been answered."""
    if turn.cold or not turn.chat:
        return False
    team = turn.team.name
    callers = [turn.chain.system.digest, digest(f"{team} {turn.model}".encode())]
    with suppress(StoreUnavailable):
        if turn.one_off:
            return is_likely(*await follow_ups.count_first_turn(team, callers))
        if turn.is_plain and len(turn.chain.replies) == 1 and match.succeeds:
            await follow_ups.count_follow_up(team, callers)
    return not turn.one_off
