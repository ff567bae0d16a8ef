"""Whether a worker's KV cache has room for a turn. Pure.

An engine evicts what was used longest ago. With more agents than fit, that is always the one whose turn is next, and
every step is computed from the start. So only as many conversations run as fit, and the rest wait.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import filterfalse, pairwise

import msgspec

from cairn_store.holds import Hold

# Shares of a cache. A conversation is let in below the first, which leaves the others room to grow, and is paused
# above the second. The rest is for the replies being generated.
ADMIT, _KEEP = 0.8, 0.95
# While a turn waits for a worker this empty, it is too large for it, and the pool is not full.
_AMPLE = 0.5
# A request passes if it adds no more than this many tokens, or this share of the cache.
_SHORT_TOKENS, _SHORT_SHARE = 512, 1 / 512
# A worker that stands idle for this share of a prompt's time may as well compute it, whatever that evicts.
_MAX_IDLE_SHARE = 0.25


class Cache(msgspec.Struct, frozen=True):
    """One worker's."""

    capacity: int
    holds: Sequence[Hold]
    prefill_tokens_per_s: float


class Need(msgspec.Struct, frozen=True):
    hold: Hold
    now: float
    follows: str | None = None
    """The conversation whose place it takes, which is usually its own."""
    by_person: bool = False
    behind_others: bool = False
    """Others of its group have waited longer."""
    replied_at: float = math.inf
    """When the reply that it follows ended. A later hold of that conversation is a sibling's."""

    def owns(self, hold: Hold) -> bool:
        return hold.key == self.hold.key or (hold.key == self.follows and (hold.idle_since or 0) <= self.replied_at)


def used_tokens(holds: Sequence[Hold]) -> int:
    own, parts = 0, defaultdict[str, int](int)
    whole = {hold.conversation for hold in holds if hold.parent != hold.conversation}
    for hold in holds:
        prefix_tokens = hold.prefix_tokens
        history_tokens = max(0, hold.history_tokens - prefix_tokens) if hold.parent else 0
        own += hold.tokens - prefix_tokens - history_tokens
        if history_tokens and hold.parent not in whole:
            parts[hold.parent] = max(history_tokens, parts[hold.parent])
    for prefixes in {hold.prefixes for hold in holds}:
        for (_, start), (digest, end) in pairwise([("", 0), *prefixes]):
            parts[digest] = max(end - start, parts[digest])
    return own + sum(parts.values())


def is_short(tokens: int, capacity: int) -> bool:
    return tokens <= max(_SHORT_TOKENS, capacity * _SHORT_SHARE)


def fits(hold: Hold, cache: Cache, copies: int = 1, outdated_tokens: int = 0) -> bool:
    """It can be in the cache beside all that the other conversations hold, with this many copies of each.

    Its outdated tokens were used last, so the engine evicts the others before them.
    """
    others = [one for one in cache.holds if one.conversation != hold.conversation]
    return copies * used_tokens([*others, hold]) + (outdated_tokens if others else 0) <= _KEEP * cache.capacity


def roomy(need: Need, caches: Sequence[Cache], home: Cache | None = None) -> list[bool]:
    """Which have room. The emptiest is left to the turns that wait, so that a large one neither starves nor blocks."""
    left = min(caches, key=lambda cache: used_tokens(cache.holds) / cache.capacity) if need.behind_others else None
    return [has_room(need, cache, at_home=cache is home, may_pass=cache is not left) for cache in caches]


def has_room(need: Need, cache: Cache, *, at_home: bool = False, may_pass: bool = False) -> bool:
    """`at_home`: it has just come back to the worker that may still have its state, which a wait would lose."""
    hold, others = need.hold, list(filterfalse(need.owns, cache.holds))
    before = next(filter(need.owns, cache.holds), None)
    if before and before.idle_since is not None:
        # The engine evicts those that have been idle for longer first, and each of those is paused when it is back.
        newer = (one for one in others if one.idle_since is None or one.idle_since > before.idle_since)
        if used_tokens([*newer, hold]) <= _KEEP * cache.capacity:
            return True
    used = used_tokens([*others, hold])
    if is_short(used - used_tokens(others), cache.capacity):
        return True
    if at_home and used <= _KEEP * cache.capacity:
        return True
    if need.behind_others:
        return may_pass and used <= _AMPLE * cache.capacity
    return (
        used <= ADMIT * cache.capacity
        or _is_within_share(need, others, cache.capacity)
        or _stands_idle(need, others, cache)
        # A wait would keep nothing in the cache.
        or all(one.fleeting or is_short(one.tokens, cache.capacity) for one in others)
    )


def hold_limit_s(capacity: int, prefill_tokens_per_s: float) -> float:
    """How long a worker takes to compute as much as it lets in.

    Holding a tenth of that for this long costs a tenth of the worker for this long, and so does computing it again.
    That is so for a conversation of any size.
    """
    return ADMIT * capacity / prefill_tokens_per_s


def _is_within_share(need: Need, others: Sequence[Hold], capacity: int) -> bool:
    """It overfills the cache, and the conversations that it evicts get back in only within their own share."""
    group = need.hold.group
    groups = [one.group for one in others if one.idle_since is None or one.tokens > one.prefix_tokens]
    own = [one for one in others if one.group == group]
    teams = [team for team, _ in {(one.team, one.group) for one in (*others, need.hold)}]
    share = ADMIT * capacity / len(set(teams)) / teams.count(need.hold.team)
    is_first = group not in groups and used_tokens([*own, need.hold]) - need.hold.tokens <= share
    if is_first and len(groups) > len(set(groups)):
        return True  # However large it is, a group's first conversation goes before another's second.
    return used_tokens(own if need.by_person else [*own, need.hold]) <= share


def _stands_idle(need: Need, others: Sequence[Hold], cache: Cache) -> bool:
    """Nothing runs, and each conversation has been away a while, or usually is for longer than the prompt takes."""
    prompt_s = need.hold.tokens / cache.prefill_tokens_per_s
    idle_before = need.now - _MAX_IDLE_SHARE * prompt_s
    return all(
        one.idle_since is not None and (one.idle_since <= idle_before or one.usual_gap_s > prompt_s) for one in others
    )
