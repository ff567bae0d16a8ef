"""Where a turn should go: one cost, in seconds that it and the turns behind it will wait. Pure."""

from collections.abc import Iterable, Sequence

import msgspec

# Estimates are noisy, and a move leaves older checkpoints behind, so a conversation moves only for a clear gain.
MOVE_MARGIN_S = 1.0
# A new conversation pays this for each live conversation on a worker, since it will share the worker for many turns.
# It must not outweigh a long queue: conversations that are stuck in one stop counting as live, which would draw more.
_CROWDING_S, _ONE_OFF_CROWDING_S = 2.0, 0.02
# Where conversations go on, a running request's next step comes soon, and then waits for half a new prompt on average.
_DELAYED_SHARE = 0.5
# What a token of history costs others on a busy worker, in tokens computed. A fetched one takes room in a second
# cache, and pushes out another conversation's. All are tuned with `cairn bench trace`.
_RECOMPUTED_BURDEN, _FETCHED_BURDEN = 60.0, 1.5
# Keeps the burden finite on a worker that is never idle.
_MIN_IDLE_SHARE = 0.1


class Demand(msgspec.Struct, frozen=True):
    """A turn's prompt, and where its KV cache is."""

    tokens: int
    held_tokens: int = 0
    """How many of them are in the holder's checkpoint."""
    holder: str | None = None
    settled: bool = False
    """The conversation lives on the holder, and does not merely share a system prompt with one that does."""
    common_tokens: int = 0
    """How many of the held tokens every worker has, or soon will."""
    one_off: bool = False
    """It is a first turn, of a kind that seldom gets a second."""

    @property
    def prefers_holder(self) -> bool:
        """It is worth a wait there. So is a new conversation that is mostly a cached document."""
        return self.settled or 2 * (self.held_tokens - self.common_tokens) > self.tokens


class Candidate(msgspec.Struct, frozen=True):
    """A worker, as placement sees it."""

    name: str
    prefill_tokens_per_s: float
    queued_tokens: int = 0
    """What it has to compute for requests that have no first token yet."""
    slot_wait_s: float = 0
    fetch_tokens_per_s: float | None = None
    """None if it cannot fetch a peer's checkpoint."""
    free_tokens: int | None = None
    """The room in its cache, if it tells."""
    request_s: float = 0
    """How long a request runs, and so how long it takes for room to come free."""
    busy_share: float = 0
    """How much of the last minute or so it had prompts to compute."""
    slots: int | None = None
    requests: int = 0
    """Those of all routers that run on it."""

    def has_room(self, demand: Demand) -> bool:
        return self.free_tokens is None or demand.tokens <= self.free_tokens


def tokens_to_compute(demand: Demand, worker: Candidate) -> int:
    reachable = worker.name == demand.holder or worker.fetch_tokens_per_s
    return demand.tokens - (demand.held_tokens if reachable else demand.common_tokens)


def wait_s(demand: Demand, worker: Candidate) -> float:
    compute_s = (worker.queued_tokens + tokens_to_compute(demand, worker)) / worker.prefill_tokens_per_s
    fetches = worker.name != demand.holder and worker.fetch_tokens_per_s
    fetch_s = (demand.held_tokens - demand.common_tokens) / fetches if fetches else 0
    room_s = 0 if worker.has_room(demand) else worker.request_s
    return max(worker.slot_wait_s, room_s) + fetch_s + compute_s


def open_to(demand: Demand, workers: Sequence[Candidate]) -> Sequence[Candidate]:
    """The workers among which new conversations are spread."""
    home = demand.holder if demand.prefers_holder else None
    roomy = [worker for worker in workers if worker.has_room(demand)]
    return [worker for worker in workers if not roomy or worker in roomy or worker.name == home]


def cost_s(demand: Demand, worker: Candidate) -> float:
    seconds = wait_s(demand, worker)
    if not demand.settled:
        # Its own tokens take as long anywhere, so they count only for the steps that they delay.
        own_s = (demand.tokens - demand.held_tokens) / worker.prefill_tokens_per_s
        delayed_steps = 0 if demand.one_off else _DELAYED_SHARE * worker.requests
        seconds += own_s * (delayed_steps - 1)
    if worker.name == demand.holder:
        return seconds
    return seconds + _burden_s(demand, worker) + (MOVE_MARGIN_S if demand.settled else 0)


def stays(demand: Demand, holder: Candidate) -> bool:
    """True if no other worker could be faster by the margin, so that none need be compared."""
    return demand.settled and wait_s(demand, holder) < MOVE_MARGIN_S


def is_worth_moving(demand: Demand, holder: Candidate, worker: Candidate, waited_s: float) -> bool:
    """Nobody knows when the holder will have room, so a turn waits for it as long as computing its history takes.

    A new conversation would crowd the holder, and that counts as time already waited.
    """
    lost_tokens = tokens_to_compute(demand, worker) - tokens_to_compute(demand, holder)
    spare_tokens = (waited_s + crowding_s(demand)) * worker.prefill_tokens_per_s
    return lost_tokens <= spare_tokens or cost_s(demand, worker) < cost_s(demand, holder)


def crowding_s(demand: Demand) -> float:
    if demand.settled:
        return 0
    return _ONE_OFF_CROWDING_S if demand.one_off else _CROWDING_S


def work_ms(demand: Demand, worker: Candidate) -> int:
    """How much longer the next turn would wait there, at most, with this one ahead of it."""
    slot_s = worker.request_s / worker.slots if worker.slots else 0
    return round(1000 * max(slot_s, tokens_to_compute(demand, worker) / worker.prefill_tokens_per_s))


def rank(demand: Demand, workers: Iterable[Candidate]) -> list[Candidate]:
    """The best first."""
    return sorted(workers, key=lambda worker: (cost_s(demand, worker), worker.name))


def _burden_s(demand: Demand, worker: Candidate) -> float:
    """Work that a move adds delays each turn that comes before the worker is next idle.

    Without this, turns flee queues by making more work, and a busy fleet never recovers.
    """
    burden = _FETCHED_BURDEN if worker.fetch_tokens_per_s else _RECOMPUTED_BURDEN
    delayed_turns = worker.busy_share / (1 - worker.busy_share + _MIN_IDLE_SHARE)
    return (demand.held_tokens - demand.common_tokens) * burden / worker.prefill_tokens_per_s * delayed_turns
