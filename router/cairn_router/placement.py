"""Where a turn should go: one cost, in seconds to its first token. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Estimates are noisy, and a move leaves older checkpoints behind, so a conversation moves only for a clear gain.
MOVE_MARGIN_S = 1.0


@dataclass(frozen=True, slots=True)
class Demand:
    tokens: int
    held_tokens: int = 0
    """How many of them are in the holder's checkpoint."""
    holder: str | None = None
    settled: bool = False
    """The conversation lives on the holder, and does not merely share a system prompt with one that does."""


@dataclass(frozen=True, slots=True)
class Candidate:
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

    def has_room(self, demand: Demand) -> bool:
        return self.free_tokens is None or demand.tokens <= self.free_tokens


def tokens_to_compute(demand: Demand, worker: Candidate) -> int:
    reachable = worker.name == demand.holder or worker.fetch_tokens_per_s
    return demand.tokens - demand.held_tokens if reachable else demand.tokens


def wait_s(demand: Demand, worker: Candidate) -> float:
    compute_s = (worker.queued_tokens + tokens_to_compute(demand, worker)) / worker.prefill_tokens_per_s
    fetches = worker.name != demand.holder and worker.fetch_tokens_per_s
    fetch_s = demand.held_tokens / fetches if fetches else 0
    room_s = 0 if worker.has_room(demand) else worker.request_s
    return max(worker.slot_wait_s, room_s) + fetch_s + compute_s


def open_to(demand: Demand, workers: Sequence[Candidate]) -> Sequence[Candidate]:
    """Those among which new conversations are spread."""
    return [worker for worker in workers if worker.has_room(demand)] or workers


def rank(demand: Demand, workers: Iterable[Candidate]) -> list[Candidate]:
    """The best first."""

    def cost(worker: Candidate) -> tuple[float, str]:
        moves = demand.settled and worker.name != demand.holder
        return wait_s(demand, worker) + (MOVE_MARGIN_S if moves else 0), worker.name

    return sorted(workers, key=cost)
