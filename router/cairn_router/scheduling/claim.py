"""One turn's hold on room in a KV cache, from its arrival until its next turn is no longer worth waiting for."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from itertools import compress

from msgspec.structs import replace

from cairn_prompt.chain import Chain
from cairn_router.conversation.gaps import ANYTHING, Gaps
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match, common_starts
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_router.scheduling import room
from cairn_router.scheduling.room import Cache, Need
from cairn_store.connection import StoreUnavailable
from cairn_store.conversations import Conversation
from cairn_store.holds import Hold, Holds

RENEW_S = 10
"""How often a running request renews its hold."""

_UNEXPECTED_HOLD_S = 1


class Claim:
    """One turn's hold. Without Redis, or on an engine that does not tell its size, it holds nothing."""

    def __init__(self, turn: Turn, match: Match, holds: Holds, gaps: Gaps, clock: Callable[[], float]) -> None:
        self._turn, self._match, self._holds, self._gaps, self._clock = turn, match, holds, gaps, clock
        previous = match.goes_on_from
        self._follows = previous if previous and _takes_place_of(previous, match) else None
        self._tokens, self.group = match.tokens, _group(turn, match)
        self._worker: Worker | None = None
        self._stale = [(self._follows.worker, self._follows.id)] if self._follows else []
        self._kept: Hold | None = None
        self.workers: Sequence[Worker] = ()
        """Those that had room for it. With none, any will do."""
        self.first: Worker | None = None
        """The worker that it tried as it came."""

    @property
    def queue(self) -> tuple[object, ...]:
        """Each group waits in an order of its own, and so do people's replies. An opening may be a batch job's."""
        turn, match = self._turn, self._match
        return turn.deployment.model, turn.revision, self.group, match.by_person and bool(match.goes_on_from)

    def hold_on(self, worker: Worker | None) -> Hold:
        """While the request runs."""
        turn, match, tokens = self._turn, self._match, self._tokens
        hold = hold_of(turn, match.conversation, match.opening, self.group, tokens, worker)
        shared = min(match.shared_tokens, tokens - (match.tokens - match.shared_tokens))
        parent = match.builds_on.id if match.builds_on else ""
        return replace(hold, parent=parent, history_tokens=shared, request=turn.id)

    async def take(
        self,
        workers: Sequence[Worker],
        first: Worker | None,
        instead: Container[Worker] | None = None,
        *,
        at_home: bool = False,
        behind_others: bool = False,
    ) -> bool:
        """True if it may run now. A turn that has just come names the worker to try `first`, and if that is its home.

        If that has no room, only those named `instead` will do. Placement may then choose any that has room.

        The hold is written as the others are read, and taken back if it did not fit. So two routers cannot both take
        the last room, and a turn that fits takes one round trip. One that is likely to wait reads first, since even a
        moment's hold could pause a conversation that comes back just then.
        """
        if not all(worker.status.cache_tokens for worker in workers):
            self.workers = workers
            return True
        home, self.first = first if first and at_home and self._has_history(first) else None, self.first or first
        target, need = home if behind_others else first, self._need(workers[0], behind_others=behind_others)
        try:
            for _ in range(len(workers) + 1):
                caches = dict(zip(workers, map(cache_of, workers, await self._put(target, workers)), strict=True))
                roomy = list(compress(workers, room.roomy(need, list(caches.values()), caches[home] if home else None)))
                if target in roomy:
                    self.workers = roomy
                    return True
                if (target := next((one for one in roomy if instead is None or one in instead), None)) is None:
                    break
            if self._worker:
                await self._put(None)
        except StoreUnavailable:
            return True
        return False

    async def settle(self, chosen: Worker) -> Worker:
        """Placement's choice, unless another turn has taken its room since. Then the worker that it had room on."""
        if (held := self._worker) and chosen is not held and chosen.status.cache_tokens:
            with suppress(StoreUnavailable):
                [holds] = await self._put(chosen, [chosen])
                return chosen if room.has_room(self._need(chosen), cache_of(chosen, holds)) else held
        return chosen

    async def move(self, worker: Worker) -> None:
        """To where the turn runs, whether or not there is room."""
        if worker is not self._worker and worker.status.cache_tokens:
            with suppress(StoreUnavailable):
                await self._put(worker)

    async def resize(self, tokens: int) -> None:
        """To the engine's count. The estimate went by the request's bytes, which its caller can pad."""
        error, self._tokens = abs(tokens - self._tokens), tokens
        if self._worker and not room.is_short(error, self._worker.status.cache_tokens or 0):
            await self.renew()

    async def renew(self) -> None:
        if self._worker:
            with suppress(StoreUnavailable):
                await self._put(self._worker)

    def keep(self, conversation: Conversation) -> None:
        """The room stays for as long after the reply as the next turn is worth waiting for."""
        if not self._worker or not (capacity := self._worker.status.cache_tokens):
            return
        team, awaited = self._turn.team.caller, conversation.awaited
        self._gaps.note_reply(team, awaited, conversation.ended_at)
        hold = hold_of(self._turn, conversation.id, conversation.opening, self.group, conversation.tokens, self._worker)
        start = replace(hold, prefixes=self._common_prefixes(hold, conversation.opening))
        if room.is_short(hold.tokens - start.prefix_tokens, capacity):
            # There can be thousands of these, so those that wait for the same share a hold on their common start.
            hold = replace(start, conversation=f"{start.prefixes[-1][0]} {awaited}", tokens=start.prefix_tokens)
        if not room.is_short(hold.tokens, capacity) and (hold_s := self._hold_s(awaited, self._worker)):
            until = conversation.ended_at + (min(hold_s, _UNEXPECTED_HOLD_S) if conversation.ahead_skipped else hold_s)
            gap_s = self._gaps.usual_s(team, awaited)
            self._kept = replace(hold, until=until, idle_since=conversation.ended_at, usual_gap_s=gap_s)

    async def end(self) -> None:
        if self._worker:
            with suppress(StoreUnavailable):
                await self._put(self._worker if self._kept else None)

    def _common_prefixes(self, hold: Hold, opening: int) -> tuple[tuple[str, int], ...]:
        """What follows the system prompt may be private, unless another conversation has just begun with it too."""
        if self._match.opens and self._match.shared_messages >= opening - 1:
            return hold.prefixes
        return hold.prefixes[: len(hold.prefixes) - len(common_starts(self._turn.chain.links[:opening]))]

    def _has_history(self, home: Worker) -> bool:
        """Tasks that open alike would pass those that wait for ever, so an opening counts only if it adds little."""
        if self._follows:
            return True
        hold, capacity = self.hold_on(home), home.status.cache_tokens or 0
        is_long = not room.is_short(hold.history_tokens - self._turn.chain.system.size // BYTES_PER_TOKEN, capacity)
        adds_little = room.is_short(hold.tokens - hold.history_tokens, capacity)
        return is_long and (self._match.goes_on_from is not None or adds_little)

    def _need(self, worker: Worker, *, behind_others: bool = False) -> Need:
        follows, replied_at = (self._follows.id, self._follows.ended_at) if self._follows else (None, 0)
        return Need(self.hold_on(worker), self._clock(), follows, self._match.by_person, behind_others, replied_at)

    async def _put(self, worker: Worker | None, read: Sequence[Worker] = ()) -> list[list[Hold]]:
        """Takes the hold from where it was. At first that is where the turn before left it."""
        now, drop = self._clock(), self._stale
        put = (worker.name, self._kept or self._running_on(worker, now)) if worker else None
        self._worker, self._stale = worker, [(worker.name, self._turn.id)] if worker else []
        return await self._holds.exchange(now, [one.name for one in read], drop, put, team=self._turn.team.name)

    def _running_on(self, worker: Worker, now: float) -> Hold:
        fleeting = self._match.goes_on_from is not None and not self._hold_s(ANYTHING, worker)
        return replace(self.hold_on(worker), until=now + 3 * RENEW_S, fleeting=fleeting)

    def _hold_s(self, awaited: str, worker: Worker) -> float:
        limit_s = room.hold_limit_s(worker.status.cache_tokens or 0, worker.load.prefill_tokens_per_s.value)
        return self._gaps.hold_s(self._turn.team.caller, awaited, limit_s)


def hold_of(turn: Turn, conversation: str, opening: int, group: str, tokens: int, worker: Worker | None) -> Hold:
    template = worker.policy(turn.deployment).template if worker else None
    prefixes = _prefixes(turn.chain, opening, tokens, tools_first=bool(template and template.tools_first))
    return Hold(0, conversation, group, tokens, prefixes)


def cache_of(worker: Worker, holds: Sequence[Hold]) -> Cache:
    return Cache(worker.status.cache_tokens or 0, holds, worker.load.prefill_tokens_per_s.value)


def _takes_place_of(previous: Conversation, match: Match) -> bool:
    """A branch does not while that still runs, or if the two share only a start."""
    return previous.id == match.conversation or bool(previous.asked and 2 * match.shared_tokens >= previous.tokens)


def _group(turn: Turn, match: Match) -> str:
    """People are a group apart, so that their team's batch jobs cannot crowd them out.

    Until it has been answered, a short opening may as well be a batch job's, so those are a third.
    """
    if not match.attended:
        return turn.team.name
    was_answered = match.goes_on_from and any(link.reply == "answer" for link in turn.chain.links[match.opening :])
    return f"{turn.team.name} {'people' if was_answered else 'openings'}"


def _prefixes(chain: Chain, opening: int, tokens: int, *, tools_first: bool) -> tuple[tuple[str, int], ...]:
    def tokens_in(size: int) -> int:
        """Tools can be padded with text that is never rendered, and what follows them must not then pass for shared."""
        return max(0, min(size // BYTES_PER_TOKEN, tokens - (chain.tip.size - size) // BYTES_PER_TOKEN))

    later_size = 0 if tools_first or not chain.stems else chain.stems[0].size
    stems = [(stem.digest[:12], tokens_in(stem.size - later_size)) for stem in chain.stems]
    starts = [
        (link.digest[:12], tokens_in(link.size)) for link in (chain.system, *common_starts(chain.links[:opening]))
    ]
    return *(stem for stem in stems if stem[1]), *starts
