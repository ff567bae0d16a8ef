"""A request's story, from its admission to its record."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from msgspec.structs import replace

from cairn_router.background.prefill_ahead import PrefillAhead
from cairn_router.conversation.cache_misses import diagnose
from cairn_router.conversation.earlier_tools import EarlierTools
from cairn_router.conversation.editor import HistoryEditor, Prepared
from cairn_router.conversation.follow_ups import expects_another_turn
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.matching import Match
from cairn_router.conversation.recent import CompletedTurn, RecentTurns
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.protocol.encodings import Encoding
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import ReserveBytes
from cairn_router.scheduling.admission import Admission
from cairn_router.scheduling.pair_choices import PairChoices
from cairn_router.scheduling.quotas import admit
from cairn_router.scheduling.scheduler import Route, Scheduler
from cairn_router.scheduling.shedding import LoadShedder
from cairn_router.scheduling.standby import Standby
from cairn_router.serving.attempt import Attempt
from cairn_router.serving.batches import encode_batch
from cairn_router.serving.relay import MAX_KEPT_BYTES
from cairn_router.serving.reply_stream import ReplyStream
from cairn_router.serving.retries import Retries
from cairn_router.serving.stored_responses import store_response
from cairn_router.telemetry.metrics import count_request
from cairn_router.telemetry.request_log import RequestLog
from cairn_router.telemetry.tracing import Tracing
from cairn_router.telemetry.usage_ledger import UsageLedger
from cairn_store.canaries import add_tallies
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.conversations import Conversation
from cairn_store.follow_ups import FollowUps
from cairn_store.quotas import Quotas
from cairn_store.tool_lists import ToolLists

logger = logging.getLogger(__name__)

_LOGGED = (
    "team",
    "model",
    "status",
    "worker",
    "continued_from",
    "cause",
    "prompt_tokens",
    "waited_tokens",
    "completion_tokens",
    "seconds",
    "client_request_id",
    "trace_id",
)


class Pipeline:
    def __init__(
        self,
        tracker: ConversationTracker,
        gaps: Gaps,
        admission: Admission,
        scheduler: Scheduler,
        standby: Standby,
        shedder: LoadShedder,
        editor: HistoryEditor,
        ahead: PrefillAhead,
        recent: RecentTurns,
        ledger: UsageLedger,
        tracing: Tracing,
        connection: Connection,
    ) -> None:
        self._tracker, self._scheduler, self._standby, self._editor = tracker, scheduler, standby, editor
        self._gaps, self._admission, self._ledger, self._tracing = gaps, admission, ledger, tracing
        self._ahead, self._recent, self._connection, self._shedder = ahead, recent, connection, shedder
        self._quotas, self._follow_ups = Quotas(connection), FollowUps(connection)
        self._earlier_tools, self._pair_choices = EarlierTools(ToolLists(connection)), PairChoices()

    async def serve(self, turn: Turn, client: ReplyStream, reserve: ReserveBytes) -> None:
        """Each pass of the loop is an attempt on one worker. `Retries` decides whether a failed one gets another."""
        scheduler = self._scheduler
        async with self._logging(turn, client) as log, self._admit(turn, log):
            retries = Retries(turn, client, log, scheduler, self._standby)
            if not await scheduler.has_workers(turn):
                await retries.wait_for_worker()
            turn, match = await self._recognise(retries.turn, client, log, reserve)
            retries.turn = turn = scheduler.beside_canary(turn, match)
            async with self._admission.claim(turn, match, log.waiting_for_room) as room:
                while True:
                    with await retries.queue(match, room.workers) as reservation:
                        route = await scheduler.place(retries.turn, match, reservation, retries.failed(), room.settle)
                        attempt = Attempt(turn, match, route, client, log, retries.cut)
                        reserve = _never_refuse if client.committed else reserve
                        async with retries.on_failure_of(attempt), attempt.running(self._tracker):
                            await room.move(route.worker)
                            prepared = await self._prepare(turn, match, route, log, reserve)
                            with self._pair_choices.running(turn.team, turn.choices if route.decode else 1):
                                async with attempt.send(prepared, room.resize, reserve) as reply:
                                    await attempt.relay(reply)
                            break
                if conversation := await self._record(turn, match, prepared, attempt, client):
                    room.keep(conversation)
        # The end of the reply goes out last, so that any router knows of this turn when the next one comes.
        await attempt.finish()

    async def encode(self, turn: Turn, request: Encoding, client: ReplyStream, reserve: ReserveBytes) -> None:
        """Embeds or ranks. There is no conversation, so each batch goes by load alone."""
        results = []
        async with self._logging(turn, client) as log, self._admit(turn, log):
            turn = self._scheduler.beside_canary(turn, None)
            for batch in request.batches():
                retries = Retries(turn, client, log, self._scheduler, self._standby)
                kept = list(map(request.keep, await encode_batch(self._scheduler, retries, batch, log)))
                reserve(sum(map(len, kept)))
                results += kept
                if sum(map(len, results)) > MAX_KEPT_BYTES:
                    raise ApiError(400, f"The reply is over {MAX_KEPT_BYTES // 2**20} MiB. Split the request.")
                # Another revision's values could not be compared with these.
                turn = replace(retries.turn, revision=log.served_by, pinned=True)
            log.encoded()
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), log.record.prompt_tokens)
        await client.send_json(200, request.reply(turn.id, results) | {"model": turn.model, "usage": usage})

    def _admit(self, turn: Turn, log: RequestLog) -> AbstractAsyncContextManager[None]:
        self._scheduler.refuse_if_full(turn)
        return admit(self._quotas, turn, log.usage)

    @asynccontextmanager
    async def _logging(self, turn: Turn, client: ReplyStream) -> AsyncIterator[RequestLog]:
        log = RequestLog(turn, client.dialect.lost_replies)
        client.more_headers = log.headers
        try:
            with self._tracing.request(turn, log.record), log.open():
                yield log
        finally:
            record = log.record
            count_request(record)
            logger.info("request ended", extra={"fields": {name: getattr(record, name) for name in _LOGGED}})
            await self._ledger.save(record, turn.deployment.ttl_s, log.bill())
            if canary := turn.deployment.canary:
                with suppress(StoreUnavailable):
                    await add_tallies(self._connection, turn.deployment, canary, log.tallies(), turn.time)

    async def _recognise(
        self, turn: Turn, client: ReplyStream, log: RequestLog, reserve: ReserveBytes
    ) -> tuple[Turn, Match]:
        match = await self._tracker.recognise(turn)
        if with_tools := await self._earlier_tools.put_back(turn, match, reserve):
            turn, match = with_tools, await self._tracker.recognise(with_tools)
        if match.previous and match.previous.seen:  # A small request can lead to a large record.
            reserve(match.previous.seen.memory_bytes)
        if last := match.succeeds:
            self._ahead.withdraw(last.id)
            if last.ahead is not None and last.id == match.conversation:
                log.waited_from(last.ahead)
        client.dialect.expect_prompt(match.tokens, match.shared_tokens)
        return turn, self._gaps.note_arrival(turn, match)

    async def _prepare(
        self, turn: Turn, match: Match, route: Route, log: RequestLog, reserve: ReserveBytes
    ) -> Prepared:
        worker = route.worker
        await self._shedder.let_others_run(turn.team.caller)  # A queue can release many large bodies at once.
        worker.check_vouched()
        reserve(0)  # While it queued, its team may have left answers unread.
        prepared = await self._editor.prepare(turn, match, worker, reserve)
        diagnosis = diagnose(turn, match, prepared, route.affinity, renders=worker.engine.renderer is not None)
        decode = route.decode.name if route.decode else None
        log.sent(worker.name, decode, match, prepared, replace(diagnosis, match_unit=worker.status.match_unit))
        await self._shedder.let_others_run(turn.team.caller)
        return prepared

    async def _record(
        self, turn: Turn, match: Match, prepared: Prepared, attempt: Attempt, client: ReplyStream
    ) -> Conversation | None:
        reply, worker = attempt.reply, attempt.worker
        answers = turn.answers(reply.messages)
        await self._editor.remember(turn, answers)
        await store_response(self._connection, turn, client.dialect, answers)
        await self._earlier_tools.remember(turn, prepared)
        expected = await expects_another_turn(self._follow_ups, turn, match)
        conversation = await self._tracker.record(
            turn, match, prepared, worker, attempt.prefill, reply.usage, answers, expects_another_turn=expected
        )
        if conversation and len(answers) == 1:
            completed = CompletedTurn(turn, prepared, answers[0].message, conversation, worker, match.one_off)
            if kept := self._recent.keep(completed):
                self._ahead.schedule(kept)
        return conversation


def _never_refuse(size: int) -> None:
    """A reply that is continued takes the memory that its failed attempt has reserved."""
