"""One model's queue, which shares its workers fairly among teams. An engine's own queue would serve a flood first."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import over_limit

MAX_WAITING = 128
"""For each team and decode worker, so that no team can fill the queue against another."""

_REFRESH_S = 1


def queue_limit(pool_size: int) -> int:
    return MAX_WAITING * max(1, pool_size)


def check_queue_length(team: str, waiting: int, pool_size: int) -> None:
    if waiting >= (limit := queue_limit(pool_size)):
        raise over_limit(f"The workers are full, and the team {team} has {limit} requests in the queue.", "queue", 1)


@dataclass(eq=False)
class Reservation:
    """A request's claim to run on one of `workers`. Leaving its context gives that up."""

    queue: "FairQueue"
    team: str
    workers: Sequence[Worker]
    size: int = 1
    """One for each reply that it asks for. It starts once one place is free, or smaller ones would pass it for ever."""
    worker: Worker | None = None
    """Where it is held, once it has been granted."""
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.queue.release(self)


class FairQueue:
    """A free place goes to the team that holds the fewest, and among equals to each in turn."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[Reservation]] = {}

    def waiting(self, team: str) -> int:
        return len(self._waiting.get(team, ()))

    def take(self, reservation: Reservation) -> bool:
        """Grants it if one of its workers is free. No waiting request can use that worker, so this passes nobody."""
        worker = max(reservation.workers, key=lambda one: one.concurrency.free)
        if worker.concurrency.free > 0:
            self._hold(reservation, worker)
        return reservation.granted.is_set()

    async def wait(
        self, reservation: Reservation, pool_size: int, refresh: Callable[[], Awaitable[Sequence[Worker]]]
    ) -> bool:
        """Workers come and go meanwhile, so `refresh` names its workers anew. False once it has none left."""
        check_queue_length(reservation.team, self.waiting(reservation.team), pool_size)
        self._waiting.setdefault(reservation.team, deque()).append(reservation)
        try:
            while reservation.workers:
                for worker in reservation.workers:
                    worker.concurrency.on_resize = partial(self._fill, worker)
                    self._fill(worker)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_REFRESH_S):
                        return await reservation.granted.wait()
                reservation.workers = await refresh()
            return reservation.granted.is_set()
        except BaseException:
            self.release(reservation)
            raise
        finally:
            if not reservation.granted.is_set():
                self._dequeue(reservation)

    def move(self, reservation: Reservation, worker: Worker) -> None:
        if (before := reservation.worker) and before is not worker:
            self._hold(reservation, worker)
            self._drop(reservation, before)

    def release(self, reservation: Reservation) -> None:
        if worker := reservation.worker:
            reservation.worker = None
            self._drop(reservation, worker)

    def _hold(self, reservation: Reservation, worker: Worker) -> None:
        reservation.worker = worker
        reservation.granted.set()
        worker.concurrency.taken += reservation.size
        self._held[reservation.team] += reservation.size

    def _drop(self, reservation: Reservation, worker: Worker) -> None:
        worker.concurrency.taken -= reservation.size
        self._held[reservation.team] -= reservation.size
        self._fill(worker)

    def _fill(self, worker: Worker) -> None:
        while worker.concurrency.free > 0 and (reservation := self._next_for(worker)):
            self._waiting[reservation.team] = self._waiting.pop(reservation.team)  # Its team goes to the back.
            self._dequeue(reservation)
            self._hold(reservation, worker)

    def _next_for(self, worker: Worker) -> Reservation | None:
        teams = sorted(self._waiting, key=self._held.__getitem__)
        return next(
            (reservation for team in teams for reservation in self._waiting[team] if worker in reservation.workers),
            None,
        )

    def _dequeue(self, reservation: Reservation) -> None:
        self._waiting[reservation.team].remove(reservation)
        if not self._waiting[reservation.team]:
            del self._waiting[reservation.team]
