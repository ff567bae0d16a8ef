"""A day of traffic on a pool that the operator's autoscaler sizes, beside one that is sized for the peak."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import simpy

from cairn_bench.report import markdown
from cairn_bench.trace.cluster import Cluster, Process, SimulatedWorker
from cairn_bench.trace.formats import Recording
from cairn_bench.trace.report import Figures, figures
from cairn_bench.trace.router import Router
from cairn_bench.trace.simulation import simulate_cairn
from cairn_bench.trace.traffic import Request, arrange, new_tokens
from cairn_operator.autoscaler import POLL_S, Autoscaler
from cairn_store.demand import Demand

DAY_S, _HOUR_S = 86_400, 3600
# Traffic at midnight, over that at noon.
_TROUGH = 0.15
# The busiest hour keeps the workers at the load that `cairn bench trace` has by default.
_PEAK_LOAD, _CACHE_S, _FETCH_SPEEDUP = 0.8, 600, 25
_FORECAST_S = 900


@dataclass(frozen=True)
class Run:
    worker_hours: float
    figures: Figures


@dataclass(frozen=True)
class Report:
    requests: int
    cluster: Cluster
    forecast_hours: float
    at_peak: Run
    autoscaled: Run
    sizes: list[tuple[float, int]]
    """When the autoscaler chose each size."""


def over_a_day(recordings: Sequence[Recording], copies: int, seed: int) -> list[Request]:
    """Each conversation keeps its pace, and starts at a time of day that is likelier the nearer it is to noon."""
    chance, minutes = random.Random(seed), range(0, DAY_S, 60)
    weights = np.cumsum([_TROUGH + (1 - _TROUGH) * math.sin(math.pi * minute / DAY_S) ** 2 for minute in minutes])
    moved: dict[Request, Request] = {}
    for request in arrange([*recordings] * copies, 1, 0, seed):
        if before := request.follows:
            time_s, follows = moved[before].time_s + request.time_s - before.time_s, moved[before]
        else:
            time_s, follows = chance.choices(minutes, cum_weights=weights.data)[0] + 60 * chance.random(), None
        moved[request] = replace(request, time_s=time_s, follows=follows)
    return sorted((one for one in moved.values() if one.time_s < DAY_S), key=lambda request: request.time_s)


def compare(requests: Sequence[Request], peak_workers: int, start_s: float, redis_url: str) -> Report:
    """A perfect forecast has, in each quarter of an hour, the workers for that time's new tokens at the peak's load."""
    times, tokens = [request.time_s for request in requests], new_tokens(requests)

    def rates(window_s: int) -> list[float]:
        return list(np.histogram(times, DAY_S // window_s, (0, DAY_S), weights=tokens)[0] / window_s)

    speed = float(max(rates(_HOUR_S))) / _PEAK_LOAD / peak_workers
    cluster = Cluster(
        workers=peak_workers,
        prefill_tokens_per_s=speed,
        cache_tokens=round(speed * _CACHE_S),
        fetch_tokens_per_s=speed * _FETCH_SPEEDUP,
    )
    forecast = [max(1, math.ceil(rate / _PEAK_LOAD / speed)) for rate in rates(_FORECAST_S)]
    pool = _Pool(cluster, start_s)
    autoscaled = simulate_cairn(requests, replace(cluster, workers=forecast[0]), redis_url, pool.run)
    at_peak = simulate_cairn(requests, cluster, redis_url)
    return Report(
        len(requests),
        cluster,
        sum(forecast) * _FORECAST_S / _HOUR_S,
        Run(peak_workers * DAY_S / _HOUR_S, figures(at_peak, peak_workers)),
        Run(pool.worker_s / _HOUR_S, figures(autoscaled, 1)),
        pool.sizes,
    )


class _Pool:
    """A worker is paid for from when it is asked for until its last reply ends. Its cache is then lost."""

    def __init__(self, cluster: Cluster, start_s: float) -> None:
        self._cluster, self._start_s = cluster, start_s
        self.worker_s = 0.0
        self.sizes: list[tuple[float, int]] = []

    def run(self, routers: Sequence[Router], workers: list[SimulatedWorker], clock: simpy.Environment) -> Process[None]:
        autoscaler, serving = Autoscaler(len(workers), clock.now), list(workers)
        ready_at: list[float] = []
        draining: list[SimulatedWorker] = []
        while clock.now < DAY_S:
            need = Demand.of_all([router.demand() for router in routers]).need("decode")
            size, before = autoscaler.update(clock.now, need, 1, 2 * self._cluster.workers, self._start_s), [*serving]
            if size != len(serving) + len(ready_at):
                self.sizes.append((clock.now, size))
            ready_at = (ready_at + [clock.now + self._start_s] * size)[: max(0, size - len(serving))]
            while len(serving) > size:
                draining.append(min(serving, key=lambda worker: worker.requests))
                serving.remove(draining[-1])
            while ready_at and ready_at[0] <= clock.now:
                ready_at.pop(0)
                workers.append(SimulatedWorker(len(workers), self._cluster, clock))
                serving.append(workers[-1])
            for router in routers if serving != before else ():
                router.fleet.resize(worker.number for worker in serving)
            draining = [worker for worker in draining if worker.requests]
            self.worker_s += (size + len(draining)) * POLL_S
            yield clock.timeout(POLL_S)


def text(report: Report) -> str:
    rows = [["", "worker-hours", "reuse", "first token: p50", "p90", "p99"]]
    for name, run in {"sized for the peak": report.at_peak, "autoscaled": report.autoscaled}.items():
        times = (run.figures.first_token_p50_s, run.figures.first_token_p90_s, run.figures.first_token_p99_s)
        rows.append([name, f"{run.worker_hours:.0f}", f"{run.figures.reuse:.1%}", *(f"{one:,.2f} s" for one in times)])
    hours = report.autoscaled.worker_hours / report.forecast_hours
    p90 = report.autoscaled.figures.first_token_p90_s / report.at_peak.figures.first_token_p90_s
    return (
        f"{report.requests:,} requests, on workers at {report.cluster.prefill_tokens_per_s:,.0f} tokens/s.\n\n"
        f"{markdown(rows)}\n\nThe pool changed size {len(report.sizes)} times. It took {hours:.2f} times the "
        f"worker-hours of a perfect forecast, and its p90 is {p90:.2f} times the peak's."
    )
