"""What this router knows of one worker: its queue, with the other routers' part in it, and its speeds."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from cairn_engines.wire import Report, Status
from cairn_router.fleet.speeds import PoolSpeeds, Rate
from cairn_store.loads import WorkerLoad

_BUSY_MEMORY_S = 60
# The share of a prompt that is assumed to be computed at most, however late its first token is.
_MAX_PROGRESS = 0.9
# Below this, a request's time is mostly overhead, and says little of the engine's speed.
_MIN_TIMED_TOKENS = 128
_HANDOVER_RETRY_S = 30
_MIN_HANDOVERS = 3


@dataclass(eq=False)
class TrackedRequest:
    """One request's share of the load, until it is closed."""

    queued_tokens: int
    started_at: float
    alone: bool
    queued_until: float
    release: Callable[["TrackedRequest"], None] | None
    first_token_s: float | None = None
    transfer_s: float = 0
    """The part of `first_token_s` that KV transfers took."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if release := self.release:
            self.release = None
            release(self)


class Load:
    def __init__(self, clock: Callable[[], float] = time.monotonic, pool: PoolSpeeds | None = None) -> None:
        self._clock, self._pool = clock, pool or PoolSpeeds()  # The fleet keeps these only while a worker does.
        self.active = 0
        """This router's requests."""
        self._queue: list[TrackedRequest] = []
        self._others = WorkerLoad()
        self._advanced_at = self._noted_at = clock()
        self._busy_share = 0.0
        self.prefill_tokens_per_s = Rate(pool=self._pool.prefill_tokens_per_s)
        self.fetch_tokens_per_s = Rate(pool=self._pool.fetch_tokens_per_s)
        self.seconds_per_request = Rate(pool=self._pool.seconds_per_request)
        self._transfer_over_compute = Rate(0, 1e-6)
        self._handovers = self._failures_in_a_row = 0
        self._handed_over_at = 0.0

    @property
    def queued_tokens(self) -> int:
        """The prompt tokens of all routers' requests that have no first token yet."""
        return sum(self._waiting_prompts()) + self._others.backlog_tokens

    @property
    def backlog_tokens(self) -> int:
        """How many of the queued tokens are still to be computed."""
        return self._own_backlog_tokens() + self._others.backlog_tokens

    @property
    def waiting_prompts(self) -> int:
        """This router's requests that have no first token yet."""
        return len(self._waiting_prompts())

    @property
    def requests(self) -> int:
        """Those of all routers."""
        return self.active + self._others.requests

    @property
    def own(self) -> WorkerLoad:
        return WorkerLoad(self.active, self._own_backlog_tokens())

    @property
    def busy_share(self) -> float:
        busy = bool(self._others.backlog_tokens or self._waiting_prompts())
        return busy + (self._busy_share - busy) * math.exp((self._noted_at - self._clock()) / _BUSY_MEMORY_S)

    def slot_wait_s(self, status: Status) -> float:
        """From the requests that the routers have sent, or else from the queue that the engine reports."""
        queue = max(0, self.requests + 1 - status.slots) if status.slots else status.waiting
        return queue / (status.slots or status.running or 1) * self.seconds_per_request.value

    def track(self, tokens: int, *, watched: bool = True) -> TrackedRequest:
        """A reply that is not streamed may never show its first token. It leaves the queue when that is due."""
        now, own = self._clock(), sum(self._waiting_prompts())
        queued = own + self._others.backlog_tokens
        due = math.inf if watched else now + (queued + tokens) / self.prefill_tokens_per_s.value
        tracked = TrackedRequest(max(1, tokens), now, alone=not queued, queued_until=due, release=self._release)
        self._note_busy_share()
        if not own:
            self._advanced_at = now
        self._queue.append(tracked)
        self.active += 1
        return tracked

    def first_token(self, tracked: TrackedRequest) -> None:
        if tracked.first_token_s is None:
            self._dequeue(tracked)
            tracked.first_token_s = self._clock() - tracked.started_at

    def observe_others(self, share: WorkerLoad) -> None:
        if share != self._others:
            self._note_busy_share()
            self._others = share

    def observe_reply(self, tracked: TrackedRequest, computed_tokens: int) -> None:
        self.seconds_per_request.observe(self._clock() - tracked.started_at, 1)
        compute_s = (tracked.first_token_s or 0) - tracked.transfer_s
        if tracked.alone and compute_s > 0 and computed_tokens >= _MIN_TIMED_TOKENS:
            self.prefill_tokens_per_s.observe(computed_tokens, compute_s)

    def observe_transfers(self, report: Report) -> None:
        if report.transferred_tokens:
            self.fetch_tokens_per_s.observe(report.transferred_tokens, report.transfer_s)
        if report.handed_over:
            self._transfer_over_compute.observe(report.transfer_s, report.compute_s)
            self._handovers += 1
        if report.handed_over or report.handover_failed:
            self._failures_in_a_row = self._failures_in_a_row + 1 if report.handover_failed else 0
            self._handed_over_at = self._clock()

    @property
    def transfer_trouble(self) -> str | None:
        """Why KV transfers to this worker are off."""
        if self._failures_in_a_row >= _MIN_HANDOVERS:
            return f"the last {self._failures_in_a_row} hand-overs failed"
        if self._handovers >= _MIN_HANDOVERS and (ratio := self._transfer_over_compute.value) > 1:
            return f"a hand-over takes {ratio:.1f} times as long as computing"
        return None

    @property
    def transfers_pay(self) -> bool:
        """Despite trouble, a transfer is tried now and then, in case that has passed."""
        return not self.transfer_trouble or self._clock() > self._handed_over_at + _HANDOVER_RETRY_S

    def _waiting_prompts(self) -> list[int]:
        if not self._queue:
            return []
        now = self._clock()
        return [tracked.queued_tokens for tracked in self._queue if now < tracked.queued_until]

    def _own_backlog_tokens(self) -> int:
        """The oldest prompt has been under way since the queue last advanced, at this router's part of the speed."""
        if not (prompts := self._waiting_prompts()):
            return 0
        tokens = sum(prompts)
        speed = self.prefill_tokens_per_s.value * tokens / (tokens + self._others.backlog_tokens)
        return math.ceil(tokens - min(prompts[0] * _MAX_PROGRESS, (self._clock() - self._advanced_at) * speed))

    def _release(self, tracked: TrackedRequest) -> None:
        self.active -= 1
        if tracked.first_token_s is None:
            self._dequeue(tracked)

    def _dequeue(self, tracked: TrackedRequest) -> None:
        self._note_busy_share()
        if self._clock() < tracked.queued_until:
            self._advanced_at = self._clock()
        self._queue.remove(tracked)

    def _note_busy_share(self) -> None:
        """Call this before each change to the queue."""
        self._busy_share, self._noted_at = self.busy_share, self._clock()
