"""Simulated workers. Each computes one prompt at a time, in order of arrival, and generates for many at once."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import simpy

from cairn_bench.trace.cache import Cache
from cairn_bench.trace.traffic import Request

_Result = TypeVar("_Result")
Process = Generator[simpy.Event, Any, _Result]


@dataclass(frozen=True, kw_only=True)
class Cluster:
    workers: int
    prefill_tokens_per_s: float
    cache_tokens: int | None = None
    """The capacity of each worker's cache. None is unlimited."""
    hybrid: bool = False
    routers: int = 1
    """Cairn's routers take the requests in turn."""
    fetch_tokens_per_s: float = 0
    """At 0, no state moves between workers."""
    output_tokens_per_s: float = 50
    """The speed of each reply."""
    slots: int = 64
    overhead_s: float = 0.02
    """What a prompt takes of its worker's time even if all of it is cached."""


@dataclass(frozen=True)
class Outcome:
    worker: int
    tokens: int
    cached_tokens: int
    fetched_tokens: int
    """The cached tokens that came from a peer."""
    fetch_s: float
    first_token_s: float


class SimulatedWorker:
    def __init__(self, number: int, cluster: Cluster, clock: simpy.Environment) -> None:
        self.number, self._cluster, self._clock = number, cluster, clock
        self._cache = Cache(cluster.cache_tokens, hybrid=cluster.hybrid)
        self._slots, self._prefill = simpy.Resource(clock, cluster.slots), simpy.Resource(clock)

    @property
    def requests(self) -> int:
        return self._slots.count + len(self._slots.queue)

    @property
    def written_tokens(self) -> int:
        return self._cache.written_tokens

    def serve(
        self, request: Request, peers: Sequence["SimulatedWorker"], on_first_token: Callable[[], None]
    ) -> Process[Outcome]:
        cluster, clock, cache = self._cluster, self._clock, self._cache
        arrived_at = clock.now
        with self._slots.request() as slot:
            yield slot
            fetched = yield from self._fetch(request, peers)
            with self._prefill.request() as turn:
                yield turn
                cached = cache.reusable(request)
                yield clock.timeout(cluster.overhead_s + (request.tokens - cached) / cluster.prefill_tokens_per_s)
                cache.keep(request, request.tokens)
            first_token_s = clock.now - arrived_at
            on_first_token()
            yield clock.timeout(request.output_tokens / cluster.output_tokens_per_s)
        fetch_s = fetched / cluster.fetch_tokens_per_s if fetched else 0
        return Outcome(self.number, request.tokens, cached, min(fetched, cached), fetch_s, first_token_s)

    def _fetch(self, request: Request, peers: Sequence["SimulatedWorker"]) -> Process[int]:
        theirs = max((peer._cache.reusable(request) for peer in peers), default=0)
        missing = max(0, theirs - self._cache.reusable(request))
        if missing:
            yield self._clock.timeout(missing / self._cluster.fetch_tokens_per_s)
            self._cache.keep(request, theirs)
        return missing
