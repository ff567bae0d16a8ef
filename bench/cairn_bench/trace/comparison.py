"""One trace on one cluster, under Cairn and under each baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cairn_bench.trace.baselines import BASELINES
from cairn_bench.trace.cluster import Cluster, Outcome
from cairn_bench.trace.report import CAIRN, WITHOUT_TRANSFERS, new_tokens_per_s
from cairn_bench.trace.simulation import simulate_baseline, simulate_cairn
from cairn_bench.trace.traffic import Request, new_tokens


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """A cluster, in proportion to its trace."""

    workers: int
    routers: int
    load: float
    """The share of the workers' time that the tokens would take which no cache can save."""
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
            cache_tokens=None if self.cache is None else round(self.cache * sum(new_tokens(requests)) / self.workers),
            hybrid=self.hybrid,
            fetch_tokens_per_s=speed * self.fetch_speedup,
        )


def compare(requests: Sequence[Request], cluster: Cluster, redis_url: str) -> dict[str, list[Outcome]]:
    """No baseline moves state between workers, so Cairn also runs without that, which shows placement alone."""
    runs = {name: simulate_baseline(name, requests, cluster) for name in BASELINES}
    runs[WITHOUT_TRANSFERS] = simulate_cairn(requests, replace(cluster, fetch_tokens_per_s=0), redis_url)
    if cluster.fetch_tokens_per_s:
        runs[CAIRN] = simulate_cairn(requests, cluster, redis_url)
    return runs
