"""One try at a turn, on one worker or one pair."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import NamedTuple

from cairn_engines.adapter import Begun, CannotContinue, EngineReply, EngineRequest, OnCount
from cairn_engines.client import FAILURES, ServerError, TooLarge
from cairn_engines.wire import within_bounds
from cairn_prompt import Json
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.matching import Match
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.load import TrackedRequest
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.reply import Reply
from cairn_router.protocol.seam import Seam, obstacle
from cairn_router.protocol.validation import ReserveBytes
from cairn_router.scheduling.scheduler import Route
from cairn_router.serving.relay import Relay
from cairn_router.serving.reply_stream import ReplyStream
from cairn_router.telemetry.request_log import RequestLog

# An adapter that counts a prompt holds its tokens, as text and as numbers.
_RENDERED_BYTES_PER_TOKEN = 14
_COUNT_S = 5


class Cut(NamedTuple):
    """A reply of which the client has a part."""

    seam: Seam
    sampled: list[int] | None


class Attempt:
    reply: Reply
    _tracked: TrackedRequest

    def __init__(
        self, turn: Turn, match: Match, route: Route, client: ReplyStream, log: RequestLog, cut: Cut | None
    ) -> None:
        self._turn, self._match, self._route, self._client, self._log = turn, match, route, client, log
        self._cut = cut
        self._relay: Relay | None = None
        self._sampled: Callable[[], list[int]] | None = None
        self.worker = route.worker
        self.prefill: Worker | None = None
        """The prefill worker, if the offer of one was taken."""
        self._sent: Json | None = None
        self._is_counted = self._is_prefilled = self._awaits_decode = False
        self._stop_watching_home: Callable[[], None] = lambda: None

    @property
    def workers(self) -> list[Worker]:
        return [self.worker, *filter(None, [self._route.decode])]

    @property
    def culprit(self) -> Worker:
        """The worker that a failure is put down to."""
        decode = self._route.decode
        return decode if decode and (self._awaits_decode or decode.health.hung) else self.worker

    @asynccontextmanager
    async def running(self, tracker: ConversationTracker) -> AsyncIterator[None]:
        """Counts as load on the worker, and raises TimeoutError if that hangs."""
        turn, route, worker = self._turn, self._route, self.worker
        try:
            with worker.load.track(route.expected_tokens, watched=turn.stream) as self._tracked:
                async with worker.health.pending.unless_hung() as self._stop_watching_home, _decoding(route.decode):
                    yield
                worker.load.observe_reply(self._tracked, 0 if self.prefill else self.reply.computed_tokens)
        except (Exception, asyncio.CancelledError) as error:
            # Placing the turn changed its conversation's record, and there is no reply to record in its place.
            if self._sent and isinstance(error, asyncio.CancelledError):
                await tracker.record_left(turn, self._match, worker, route.prefill)
                await self._count_if_untold()
            else:
                offered_prefill = bool(self._sent and route.prefill)
                self._log.unserved(offered_prefill=offered_prefill, computed=self._refused_after_prefill(error))
                await tracker.record_unserved(turn, self._match, worker)
            raise
        self._log.replied(self.reply)

    @asynccontextmanager
    async def send(self, prepared: Prepared, on_count: OnCount, reserve: ReserveBytes) -> AsyncIterator[EngineReply]:
        async def counted(tokens: int) -> None:
            reserve(_RENDERED_BYTES_PER_TOKEN * tokens)
            self._tracked.queued_tokens = max(1, min(tokens, self._tracked.queued_tokens))
            self._log.counted(tokens)
            self._is_counted = True
            await on_count(tokens)

        turn, route, deployment = self._turn, self._route, self._turn.deployment
        for worker in self.workers:
            worker.check_vouched()
        if turn.lora and not self.worker.entry.takes_adapters:  # It has come since the turn did.
            raise ServerError(503, "It takes no adapter.")
        resumes = route.plan.parent is not None and route.affinity == "same"
        request = EngineRequest(
            turn.path,
            prepared.request,
            route.plan,
            resumes,
            deployment.ttl_s,
            deployment.rules.restore,
            thinking_budget=self._client.dialect.thinking_budget,
            lora=turn.lora,
            begun=self._begun(prepared),
            on_count=counted,
            reserve=reserve,
            on_decode_failure=self._blame_decode,
        )
        is_long = route.expected_tokens >= deployment.min_tokens
        prefilling = route.prefill.load.track(route.expected_tokens) if route.prefill and is_long else None
        self._sent = prepared.request
        with prefilling or nullcontext():
            async with self.worker.engine.decode(request) as reply:
                if prefilling:
                    prefilling.close()
                self._note_prefill(reply)
                if route.decode:
                    # The prefill half has done its part, and may fail or go without harm.
                    self._stop_watching_home()
                    self._blame_decode()
                yield reply

    async def relay(self, reply: EngineReply) -> None:
        """Passes on all of the reply but its end, which `finish` sends."""
        self._relay = Relay(self._turn, self._client, self._log.max_cached_tokens, self._cut and self._cut.seam)
        self.reply, self._sampled = self._relay.reply, reply.sampled
        await self._relay.receive(reply, self._note_first_output, self.workers[-1].health.heard)

    async def finish(self) -> None:
        assert self._relay is not None
        await self._relay.finish()

    def cut(self) -> Cut:
        """What the client has, now that this attempt has failed. Raises `CannotContinue`."""
        if self._relay is None:
            assert self._cut is not None
            return self._cut
        if self._turn.choices > 1 or not self._turn.chat:
            raise CannotContinue("it has several choices" if self._turn.chat else "it is not a chat's")
        cut = Cut(self._relay.seam(), self._sampled() if self._sampled else None)
        if cut.seam.reply.is_empty:
            return cut  # Any worker can start it again.
        if self.worker.engine.renderer is None:
            raise CannotContinue("its server cannot render a prompt")
        if cause := obstacle(self._turn.body):
            raise CannotContinue(cause)
        return cut

    def _begun(self, prepared: Prepared) -> Begun | None:
        if self._cut is None or self._cut.seam.reply.is_empty or prepared.history is None:
            return None
        return Begun(self._cut.seam.reply, self._cut.sampled, prepared.history.reasoning_field)

    async def _count_if_untold(self) -> None:
        """llama.cpp's worker tells its count only after prefill, and keeps what it computed for a client that left."""
        renderer, is_told = self.worker.engine.renderer, self._relay or self.worker.status.cache_tokens
        if renderer and self._turn.chat and self._sent and not is_told:
            with suppress(*FAILURES):
                async with asyncio.timeout(_COUNT_S):
                    self._log.counted(await renderer.count_tokens(await renderer.apply_template(self._sent)))

    def _refused_after_prefill(self, error: BaseException) -> bool:
        if isinstance(error, TooLarge):  # Before the count, it would be the rendering that is too large.
            return self._is_counted or self._relay is not None
        if isinstance(error, ServerError):
            return error.after_prefill or (error.status == 400 and self._is_prefilled)
        return isinstance(error, ApiError) and self._relay is not None

    def _blame_decode(self) -> None:
        self._awaits_decode = True

    def _note_prefill(self, reply: EngineReply) -> None:
        if report := reply.report and within_bounds(reply.report):
            self._is_prefilled = not report.handover_failed
            self.prefill = self._route.prefill if report.handed_over else None
            self.worker.load.observe_transfers(report)
            self._tracked.transfer_s = report.transfer_s
            self._log.prefilled(report, self.prefill.name if self.prefill else None)
        if prompt_tokens := reply.prompt_tokens or (report and report.prompt_tokens):
            self._log.counted(prompt_tokens, prompt_tokens)
            self._client.dialect.expect_prompt(prompt_tokens, self._log.expected_cached_tokens(prompt_tokens))
        if not report and (self._turn.body.get("n") or 1) > 1:
            self._log.doubt_cached_tokens()

    def _note_first_output(self) -> None:
        self.worker.load.first_token(self._tracked)
        self._log.first_token(self.reply)


@asynccontextmanager
async def _decoding(worker: Worker | None) -> AsyncIterator[None]:
    if worker is None:
        yield
        return
    with worker.load.track(0, watched=False):
        async with worker.health.pending.unless_hung():
            yield
