"""One batch of texts to embed or rank, on the least loaded worker that answers."""

from typing import NamedTuple

from cairn_engines.adapter import CannotContinue
from cairn_engines.client import FAILURES
from cairn_engines.encoder import Batch
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.encodings import count_characters
from cairn_router.scheduling.scheduler import Scheduler
from cairn_router.serving.attempt import Cut
from cairn_router.serving.retries import Retries
from cairn_router.telemetry.request_log import RequestLog


class _Attempt(NamedTuple):
    culprit: Worker
    workers: list[Worker]

    def cut(self) -> Cut:
        raise CannotContinue("it is not streamed")


async def encode_batch(scheduler: Scheduler, retries: Retries, batch: Batch, log: RequestLog) -> list[list[float]]:
    match = Match(Relation.NEW, retries.turn.id, None, count_characters(batch) // BYTES_PER_TOKEN + 1, one_off=True)
    while True:
        with await retries.queue(match) as reservation:
            worker = (await scheduler.place(retries.turn, match, reservation, retries.failed())).worker
            async with retries.on_failure_of(_Attempt(worker, [worker])):
                return await _on_worker(worker, retries.turn, batch, match, log)


async def _on_worker(worker: Worker, turn: Turn, batch: Batch, match: Match, log: RequestLog) -> list[list[float]]:
    """The estimate is charged first, so that it stands if the client leaves."""
    assert worker.encoder is not None
    worker.check_vouched()
    log.add_input(worker, match, match.tokens)
    with worker.load.track(match.tokens) as tracked:
        try:
            async with worker.health.pending.unless_hung():
                encoded = await worker.encoder.encode(worker.entry.model or turn.deployment.model, batch)
        except FAILURES:
            log.add_input(worker, match, -match.tokens)
            raise
        worker.load.first_token(tracked)
        worker.load.observe_reply(tracked, match.tokens)
    log.add_input(worker, match, (encoded.tokens or match.tokens) - match.tokens)
    return encoded.values
