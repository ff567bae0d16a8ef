"""Running a trace in simulated time, under Cairn and under each baseline."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, cycle
from typing import cast

import simpy

from cairn_bench.endpoint import BenchError
from cairn_bench.trace.baselines import BASELINES
from cairn_bench.trace.cluster import Cluster, Outcome, Process, SimulatedWorker
from cairn_bench.trace.report import CAIRN, WITHOUT_TRANSFERS, new_tokens_per_s
from cairn_bench.trace.router import Router
from cairn_bench.trace.traffic import Request, new_tokens
from cairn_store.connection import Connection
from cairn_store.loads import SHARE_S

Beside = Callable[[Sequence[Router], list[SimulatedWorker], simpy.Environment], Process[None]]
"""A process that runs beside the traffic, and may add workers."""


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """A cluster, in proportion to its trace."""

    workers: int
    routers: int
    load: float
    """The share of the workers' time that would go to prefill if no token were computed twice."""
    cache: float | None
    """All the workers' caches together, over the working set."""
    hybrid: bool
    fetch_speedup: float
    """How many times faster a token is fetched than computed."""

    def cluster(self, requests: Sequence[Request]) -> Cluster:
        speed = new_tokens_per_s(requests) / self.load / self.workers
        return Cluster(
            workers=self.workers,
            routers=self.routers,
            prefill_tokens_per_s=speed,
            cache_tokens=self._cache_tokens(requests),
            hybrid=self.hybrid,
            fetch_tokens_per_s=speed * self.fetch_speedup,
        )

    def _cache_tokens(self, requests: Sequence[Request]) -> int | None:
        """No engine can serve a prompt that does not fit in its cache."""
        if self.cache is None:
            return None
        share = round(self.cache * sum(new_tokens(requests)) / self.workers)
        return max(share, *(request.tokens for request in requests))


def compare(requests: Sequence[Request], cluster: Cluster, redis_url: str) -> dict[str, list[Outcome]]:
    """No baseline moves state between workers, so Cairn also runs without that, which shows placement alone."""
    runs = {name: simulate_baseline(name, requests, cluster) for name in BASELINES}
    runs[WITHOUT_TRANSFERS] = simulate_cairn(requests, replace(cluster, fetch_tokens_per_s=0), redis_url)
    if cluster.fetch_tokens_per_s:
        runs[CAIRN] = simulate_cairn(requests, cluster, redis_url)
    return runs


def simulate_baseline(name: str, requests: Sequence[Request], cluster: Cluster) -> list[Outcome]:
    clock = simpy.Environment()
    return _replay(requests, BASELINES[name](_workers(cluster, clock)).serve, clock)


def simulate_cairn(
    requests: Sequence[Request], cluster: Cluster, redis_url: str, beside: Beside | None = None
) -> list[Outcome]:
    """Empties the Redis first."""
    clock, connection = simpy.Environment(), Connection(redis_url)
    with closing(asyncio.new_event_loop()) as loop:
        try:
            loop.run_until_complete(connection.redis.flushdb())
            workers, ids = _workers(cluster, clock), map(str, count())
            routers = [Router(cluster, workers, connection, loop, clock, ids) for _ in range(cluster.routers)]
            in_turn = cycle(routers)

            def serve(request: Request) -> Process[Outcome]:
                outcome = yield from next(in_turn).serve(request)
                if not connection.is_up:
                    raise BenchError("Redis stopped answering, so the router placed turns without it.")
                return outcome

            if len(routers) > 1:
                clock.process(_keep_sharing(routers, clock))
            if beside:
                clock.process(beside(routers, workers, clock))
            return _replay(requests, serve, clock)
        finally:
            loop.run_until_complete(connection.close())


def _workers(cluster: Cluster, clock: simpy.Environment) -> list[SimulatedWorker]:
    return [SimulatedWorker(number, cluster, clock) for number in range(cluster.workers)]


def _keep_sharing(routers: Sequence[Router], clock: simpy.Environment) -> Process[None]:
    for router in cycle(routers):
        yield clock.timeout(SHARE_S / len(routers))
        router.share_load()


def _replay(
    requests: Sequence[Request], serve: Callable[[Request], Process[Outcome]], clock: simpy.Environment
) -> list[Outcome]:
    clients: dict[Request, simpy.Process] = {}

    def client(request: Request) -> Process[Outcome]:
        yield clock.timeout(request.time_s)
        if request.follows:
            yield clients[request.follows]
        return (yield from serve(request))

    clients.update((request, clock.process(client(request))) for request in requests)
    clock.run(clock.all_of(clients.values()))
    return [cast(Outcome, process.value) for process in clients.values()]
