"""Bringing one prompt's state to a decode worker, from wherever the most of it is, and noting what that leaves."""

import logging
import secrets
from array import array
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from cairn_engines.adapter import streamed
from cairn_engines.client import FAILURES, ServerError
from cairn_engines.vllm.nixl import Received, hand_over
from cairn_engines.vllm.prompt import Call, Prompt
from cairn_engines.vllm.server import VllmServer
from cairn_engines.vllm.stream import Stream, with_token_ids
from cairn_engines.vllm.transfer_plan import plan_transfer
from cairn_engines.wire import Plan, Report, is_evicted
from cairn_prompt.prefixes import Prefix, starting
from cairn_store.token_records import CachedPrefix

log = logging.getLogger(__name__)

_NEWEST_MARKS, _NEWEST_ANCHORS = 8, 4
# A prompt ends with the opening of a reply, which reads otherwise once that reply's reasoning is stripped.
_OPENING_TOKENS = 8


def salt_for(server: VllmServer, plan: Plan) -> dict[str, str]:
    return {"cache_salt": secrets.token_hex(16)} if plan.cold else server.salt(plan.tenant)


class KvTransfer:
    def __init__(
        self, prompt: Prompt, plan: Plan, decode: VllmServer, prefill: VllmServer | None, peers: Sequence[VllmServer]
    ) -> None:
        self._prompt, self._plan, self._decode, self._prefill = prompt, plan, decode, prefill
        self._servers = [decode, *peers, *([prefill] if prefill else [])]
        self._marks: list[CachedPrefix] = []
        self.report: Report | None = None
        """None while the decode worker's own count is the whole truth."""

    @property
    def marks(self) -> list[CachedPrefix]:
        marks = list({(mark.holder, mark.prefix, mark.anchor): mark for mark in self._marks}.values())
        anchors = [mark for mark in marks[:-_NEWEST_MARKS] if mark.anchor]
        return anchors[-_NEWEST_ANCHORS:] + marks[-_NEWEST_MARKS:]

    @property
    def held(self) -> dict[VllmServer, int]:
        counts = {mark.holder: mark.prefix.count for mark in sorted(self._marks, key=lambda mark: mark.prefix)}
        return {server: 0 if self._has_evicted(server) else counts.get(server.holder, 0) for server in self._servers}

    def consider(self, marks: Iterable[CachedPrefix]) -> None:
        """Only those that the prompt starts with count."""
        marks = list(marks)
        shared = starting(self._prompt.identity, (mark.prefix for mark in marks))
        self._marks += [mark for mark in marks if mark.prefix in shared]

    def waited_from(self, tokens: int) -> Report:
        """The tokens after these were computed, somewhere, while the client waited."""
        report = self.report = self.report or Report(tokens)
        report.cached_tokens = min(report.cached_tokens, tokens)
        return report

    @asynccontextmanager
    async def to(self, call: Call, *, needs_sampled: bool = True) -> AsyncIterator[Stream]:
        """If anything fails on the way, the decode worker computes the prompt for itself."""
        async with AsyncExitStack() as stack:
            after_prefill = False
            try:
                stream = await self._with_help(call, stack)
            except FAILURES as error:
                log.warning("%s computes for itself, because a hand-over failed: %r", self._decode.url, error)
                refused = isinstance(error, ServerError) and error.status == 400
                self.waited_from(max(self.held.values())).handover_failed = not refused
                stream, after_prefill = None, isinstance(error, ServerError) and error.after_prefill
            handed_over = stream is not None
            if stream is None:
                # vLLM gives the sampled ids only together with all of the prompt's.
                body = (with_token_ids if needs_sampled else streamed)(call.body) | salt_for(self._decode, self._plan)
                try:
                    response = await stack.enter_async_context(await self._decode.open(call.path, body))
                except ServerError as error:
                    error.after_prefill = after_prefill
                    raise
                stream = Stream(response, shows_token_ids=bool(call.body.get("return_token_ids")))
            yield stream
        self._mark_decode(len(call.tokens), stream.sampled, handed_over)

    async def _with_help(self, call: Call, stack: AsyncExitStack) -> Stream | None:
        prompt, tenant, length = self._prompt, self._plan.tenant, len(call.tokens)
        offer = (self._prefill, self._plan.handover.min_tokens) if self._prefill and self._plan.handover else None
        way = plan_transfer(length, self.held, self._decode, offer, self._decode.metrics.unit, prompt.can_cut)
        involved = set(filter(None, (way.source, way.computer, self._decode)))
        if len(involved) > 1 and any(server.detached.is_full for server in involved):
            log.warning("%s computes for itself, because too many abandoned hand-overs are open", self._decode.url)
            return None
        if way.source:
            # The conversation may be moving because its source has a queue.
            part = prompt.cut(way.fetched).ahead_of_queue()
            async with way.computer.while_answering(), hand_over(way.source, part, way.computer, part, tenant) as fetch:
                self._count(fetch, way.fetched - self.held[way.computer])
                await fetch.stream.drain()
            self._mark(way.computer, way.fetched - 1)
        if way.computer is self._decode:
            return None
        received = await stack.enter_async_context(
            hand_over(way.computer, prompt.cut(length), self._decode, call, tenant)
        )
        self._count(received, length - self.held[self._decode]).handed_over = way.computer is self._prefill
        self._mark(way.computer, length - 2)
        return received.stream

    def _has_evicted(self, server: VllmServer) -> bool:
        """Using a prefix renews the shorter ones, so the last use decides for all."""
        uses = [(mark.written_tokens, mark.prefix.count) for mark in self._marks if mark.holder == server.holder]
        written, tokens = max(uses, default=(0, 0))
        return is_evicted(tokens, written, server.metrics.written_tokens, server.metrics.kept_tokens)

    def _count(self, received: Received, tokens: int) -> Report:
        report = self.waited_from(received.cached_tokens)
        report.compute_s += received.compute_s
        report.transfer_s += received.transfer_s
        report.transferred_tokens += tokens
        return report

    def _mark_decode(self, length: int, sampled: "array[int]", handed_over: bool) -> None:
        if self._decode.retention.keeps_replies:
            self._mark(self._decode, length - _OPENING_TOKENS)
            self._mark(self._decode, length + len(sampled) - 1, self._prompt.identity[:length] + sampled)
        elif not handed_over or self._decode.metrics.aligned(length - 1) == length - 1:
            self._mark(self._decode, length - 1)

    def _mark(self, server: VllmServer, max_tokens: int, with_reply: Sequence[int] | None = None) -> None:
        tokens = (with_reply or self._prompt.identity)[: server.metrics.aligned(max_tokens)]
        anchor = self._prompt.ends_with_user and not with_reply
        self._marks.append(CachedPrefix(server.holder, Prefix.of(tokens), anchor, server.metrics.written_tokens))
