"""The router's metrics. Every label's values come from the catalog or from a fixed list, never from a request."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import takewhile
from typing import TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.worker import Worker
from cairn_router.protocol import foreign_blocks
from cairn_store.catalog import ADMIN
from cairn_store.connection import Connection
from cairn_store.quotas import Meter
from cairn_store.requests import Cause, RequestRecord, TurnKind

_Family = TypeVar("_Family", Counter, Histogram)

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_USAGE, _BY_TURN = ["model", "team"], ["model", "team", "turn"]
_STATUSES = (200, 400, 429, 499, 500, 503)
_LIMITS = (*get_args(Meter), "concurrentRequests", "tokensPerMonth", "queue")
# Of a name and a team. Any namespace can make a thousand names, and a scrape takes 0.25 ms for each pair.
_MAX_AT_ZERO = 1000

disable_created_metrics()  # type: ignore[no-untyped-call]
_OWN = CollectorRegistry()
_counter, _histogram = partial(Counter, registry=_OWN), partial(Histogram, registry=_OWN, buckets=_SECONDS)

_requests = _counter("cairn_requests", "Requests that ended, by status.", [*_USAGE, "status"])
_refusals = _counter("cairn_refusals", "Requests refused with a 429, by the limit reached.", [*_USAGE, "limit"])
_shed = _counter("cairn_shed_requests", "Requests refused unread, since the router was full.", ["team"])
_causes = _counter("cairn_cache_causes", "Answered requests, by their x-cairn-cache.", [*_USAGE, "cause"])
_prompt = _counter("cairn_prompt_tokens", "Prompt tokens, cached or not.", _BY_TURN)
_waited = _counter("cairn_waited_tokens", "Prompt tokens computed while a client waited.", _BY_TURN)
_floor = _counter("cairn_floor_tokens", "Prompt tokens that were new in their request.", _BY_TURN)
_output = _counter("cairn_output_tokens", "Tokens generated.", _USAGE)
_lost = _counter("cairn_reasoning_lost", "Requests with a reply whose reasoning could not be restored.", _USAGE)
_fallbacks = _counter("cairn_fallbacks", "Requests for this model that went to its fallback.", _USAGE)
_continued = _counter("cairn_streams_continued", "Replies that ended well, on another worker than they began.", _USAGE)
_ahead = _counter("cairn_ahead_computed_tokens", "Tokens that prefill ahead computed.", ["model"])
_ahead_used = _counter("cairn_ahead_used_tokens", "Those that a turn then reused. The rest were wasted.", ["model"])
_transferred = _counter("cairn_transferred_tokens", "Tokens whose state moved while a client waited.", ["model"])
_first_token = _histogram("cairn_first_token_seconds", "Time to first token.", _BY_TURN)
_queue = _histogram("cairn_queue_seconds", "Time spent waiting for a worker.", _USAGE)
_room = _counter("cairn_room_wait_seconds", "Time that requests have waited for room in a full KV cache.", _USAGE)
_transfer = _histogram("cairn_transfer_seconds", "Time that a request's state spent moving.", ["model"])


@cache
def _series(metric: _Family, *labels: object) -> _Family:
    """`labels` takes a lock and spells out each value, every time."""
    return metric.labels(*labels)


def count_shed(team: str) -> None:
    _series(_shed, team).inc()


def count_request(record: RequestRecord) -> None:
    model, seconds = record.model, record.seconds
    usage, by_turn = (model, record.team), (model, record.team, record.turn)
    _series(_requests, *usage, record.status).inc()
    if record.limit:
        _series(_refusals, *usage, record.limit).inc()
    if record.status == 200:
        _series(_causes, *usage, record.cause).inc()
    _series(_prompt, *by_turn).inc(record.prompt_tokens or 0)
    _series(_output, *usage).inc(record.completion_tokens or 0)
    if record.waited_tokens is not None:
        _series(_waited, *by_turn).inc(record.waited_tokens)
        _series(_floor, *by_turn).inc(record.floor_tokens or 0)
    if record.lost_messages:
        _series(_lost, *usage).inc()
    if record.fallback_for:
        _series(_fallbacks, record.fallback_for, record.team).inc()
    if record.continued_from and record.status == 200:
        _series(_continued, *usage).inc()
    if record.ahead_tokens:
        _series(_ahead_used, model).inc(record.ahead_tokens)
    if record.transferred_tokens:
        _series(_transferred, model).inc(record.transferred_tokens)
    if seconds.first_token is not None:
        _series(_first_token, *by_turn).observe(seconds.first_token)
        _series(_queue, *usage).observe((seconds.room or 0) + (seconds.queue or 0))
    if seconds.room:
        _series(_room, *usage).inc(seconds.room)
    if seconds.transfer:
        _series(_transfer, model).observe(seconds.transfer)


def count_ahead(model: str, tokens: int) -> None:
    _ahead.labels(model).inc(tokens)


@cache
def _start_at_zero(model: str, team: str) -> None:
    """rate() cannot see the step from no series to its first value, which for a rare error is all that there is.

    The histograms by team are left to their first observation: they would triple the series of an idle team.
    """
    by_turn = dict.fromkeys((_prompt, _waited, _floor), get_args(TurnKind))
    for counter, values in {_requests: _STATUSES, _refusals: _LIMITS, _causes: get_args(Cause), **by_turn}.items():
        for value in values:
            counter.labels(model, team, value)
    for counter in (_output, _lost, _room, _fallbacks, _continued):
        counter.labels(model, team)
    _shed.labels(team)
    for metric in (_ahead, _ahead_used, _transferred, _transfer):
        metric.labels(model)


class FleetGauges(Collector):
    """The counters of all that the catalog allows, and the workers as this router sees them, at a scrape."""

    def __init__(
        self, fleet: Fleet, connection: Connection, wanted_tokens: Callable[[str], int], held: Mapping[str, int]
    ) -> None:
        self._fleet, self._connection, self._wanted_tokens, self._held = fleet, connection, wanted_tokens, held

    def collect(self) -> Iterator[Metric]:
        wanted = GaugeMetricFamily(
            "cairn_room_wanted_tokens", "The KV cache that this router's requests are waiting for.", labels=["model"]
        )
        held = GaugeMetricFamily(
            "cairn_held_requests", "This router's requests that wait for a worker to come.", labels=["model"]
        )
        for deployment in self._fleet.deployments:
            held.add_metric([deployment.model], self._held.get(deployment.model, 0))
            wanted.add_metric([deployment.model], self._wanted_tokens(deployment.model))
        teams = (ADMIN, *self._fleet.teams)
        pairs = (
            (name, team.name) for one in self._fleet.deployments for team in teams for name in team.usable_models(one)
        )
        for pair in takewhile(lambda _: _start_at_zero.cache_info().currsize < _MAX_AT_ZERO, pairs):
            _start_at_zero(*pair)
        yield from (wanted, held)
        yield from _OWN.collect()
        yield from foreign_blocks.COUNTER.collect()
        yield GaugeMetricFamily("cairn_redis_up", "Whether Redis answered its last call.", self._connection.is_up)
        gauges = {
            "ready": "Whether it answers probes, and is not ejected.",
            "active_requests": "This router's requests that it is serving.",
            "queued_requests": "This router's requests that wait for a place on it.",
            "engine_queued_requests": "Requests in the engine's own queue, from any router.",
            "slow_transfers": "Whether KV transfers to it are off, for failing or being slow.",
        }
        labels = ["model", "role", "worker"]
        families = [GaugeMetricFamily(f"cairn_worker_{name}", text, labels=labels) for name, text in gauges.items()]
        for worker in self._fleet.workers:
            for family, value in zip(families, _readings(worker), strict=True):
                family.add_metric([worker.deployment.model, worker.entry.role, worker.name], value)
        yield from families


def _readings(worker: Worker) -> tuple[int, ...]:
    # A pair's requests take their places on its prefill half.
    is_decode_half = worker.entry.paired and worker.entry.role == "decode"
    return (
        worker.in_service,
        worker.load.active if is_decode_half else worker.concurrency.taken,
        worker.concurrency.waiting,
        worker.status.waiting,
        bool(worker.load.transfer_trouble),
    )
