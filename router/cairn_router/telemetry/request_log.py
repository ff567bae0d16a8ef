"""Keeping one request's record, as the request goes along. Pure, but for the clock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

import msgspec

from cairn_engines.client import FAILURES
from cairn_engines.wire import Report
from cairn_router.conversation.cache_misses import Diagnosis, unchanged_tokens
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.matching import BYTES_PER_TOKEN, Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.reply import Reply
from cairn_store.canaries import Tally
from cairn_store.requests import CLIENT_LEFT, Change, RequestRecord, TurnKind
from cairn_store.usage import Usage, today

_FRAME_TOKENS = 12
_MAX_CHARGED_TOKENS = 2**23
"""Of each kind, for one request. The worker reports them, and a team's quota is for all its models."""


class RequestLog:
    def __init__(self, turn: Turn, lost_replies: int = 0) -> None:
        self._turn, self._lost_replies = turn, lost_replies
        kind: TurnKind = "first" if not turn.chain.replies else "tool" if turn.last_role == "tool" else "user"
        self.record = RequestRecord(turn.id, turn.time, turn.team.name, turn.model, CLIENT_LEFT, kind)
        self.record.lost_messages, self.record.client_request_id = lost_replies, turn.client_request_id
        self.record.fallback_for = turn.fallback_for
        self.served_by: str | None = None
        """A revision."""
        self.failed_revisions: set[str] = set()
        self._match: Match | None = None
        self._unchanged_tokens: int | None = None
        self._reply: Reply | None = None
        self._queue_s = 0.0
        self._diagnosis: Diagnosis | None = None
        self._report: Report | None = None
        self._opened_at = time.monotonic()
        self._chargeable = self._was_computed = False
        self._prompt_tokens: int | None = None
        self._text_tokens = 0
        self.max_cached_tokens: int | None = None
        """The prompt's tokens beyond this many were computed, on some worker, while the client waited."""

    def headers(self) -> dict[str, str]:
        record = self.record
        cause = self._diagnosis and self._diagnosis.cause
        named = {
            "x-cairn-worker": record.worker,
            "x-cairn-prefill-worker": record.prefill_worker,
            "x-cairn-cache": cause,
            "x-cairn-fallback": quote(record.model) if record.fallback_for else None,
            "x-cairn-reasoning-lost": str(record.lost_messages or ""),
        }
        return {name: value for name, value in named.items() if value}

    def usage(self) -> tuple[int, int]:
        """The uncached and the output tokens. A reply that was cut, or that has no counts, is estimated."""
        if self._match is None or not self._chargeable:
            return 0, 0
        _, uncached = self._prompt_counts(self._match)
        return min(uncached, _MAX_CHARGED_TOKENS), min(self._output_tokens(), _MAX_CHARGED_TOKENS)

    def bill(self) -> Usage | None:
        """What the client was told or, if it was told nothing, an estimate. None if no worker served the request."""
        turn, record, match = self._turn, self.record, self._match
        if match is None or not self._chargeable:
            return None
        prompt, computed = self._prompt_counts(match)
        counts = (prompt - computed, computed, self._output_tokens())
        tokens = (max(0, min(count, _MAX_CHARGED_TOKENS)) for count in counts)
        return Usage(today(), record.team, turn.key_name, record.model, turn.user, 1, *tokens)

    def tallies(self) -> dict[str, Tally]:
        """What it adds to a canary's comparison, by revision."""
        first_token_s = self.record.seconds.first_token or 0
        served = {} if self.served_by is None else {self.served_by: Tally(1, 0, first_token_s)}
        return served | dict.fromkeys(self.failed_revisions, Tally(1, 1))

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Times the wait in the fair queue, also if the client leaves there."""
        since_s = self._elapsed_s()
        try:
            yield
        finally:
            if not self.record.continued_from:
                self._queue_s += self._elapsed_s() - since_s

    @contextmanager
    def waiting_for_room(self) -> Iterator[None]:
        since_s = self._elapsed_s()
        try:
            yield
        finally:
            self.record.seconds.room = _rounded(self._elapsed_s() - since_s)

    def sent(self, home: str, decode: str | None, match: Match, prepared: Prepared, diagnosis: Diagnosis) -> None:
        """Each attempt overwrites the last. The time of failed attempts counts as routing."""
        record = self.record
        record.conversation, record.worker = match.conversation, decode or home
        record.prefill_worker = record.home_worker = home if decode else None
        record.previous_worker = match.succeeds.worker if match.succeeds else None
        record.restored_messages = len(prepared.restored)
        record.lost_messages = max(len(prepared.lost), self._lost_replies)
        if not record.continued_from:
            record.seconds.routing, record.seconds.first_token = _rounded(self._elapsed_s() - self._waited_s), None
        self._diagnosis, self._report, self._chargeable = diagnosis, None, True
        self._match, self._unchanged_tokens = match, unchanged_tokens(match, prepared)

    def cut(self, worker: str) -> None:
        """The client has a part of the reply from this worker. All that follows counts as decoding."""
        self.record.continued_from += (worker,)

    def add_input(self, worker: Worker, match: Match, tokens: int) -> None:
        """For a batch to embed or rank. All of its tokens are computed."""
        record = self.record
        record.prompt_tokens = record.waited_tokens = record.floor_tokens = (record.prompt_tokens or 0) + tokens
        record.worker, record.cause = worker.name, "first-turn"
        self._match, self._chargeable = match, record.prompt_tokens > 0

    def encoded(self) -> None:
        seconds, self.record.status = self.record.seconds, 200
        seconds.first_token = self._elapsed_s()
        seconds.prefill = _rounded(max(0, seconds.first_token - self._queue_s))

    def unserved(self, *, offered_prefill: bool, computed: bool) -> None:
        """An attempt has failed. The team pays if it had output, or was refused with its prompt left in a cache."""
        self._was_computed |= computed
        self._chargeable = self._was_computed or self._reply is not None
        if offered_prefill and self._match:
            # The prefill worker may hold the new tokens now, but the client has waited for them.
            self.waited_from(self._match.shared_tokens)

    def waited_from(self, tokens: int) -> None:
        self.max_cached_tokens = tokens if self.max_cached_tokens is None else min(tokens, self.max_cached_tokens)

    def expected_cached_tokens(self, prompt_tokens: int) -> int:
        estimate = self._match.shared_tokens if self._match else 0
        return min(prompt_tokens, estimate if self.max_cached_tokens is None else self.max_cached_tokens)

    def counted(self, text_tokens: int, prompt_tokens: int | None = None) -> None:
        """What a worker has told before its reply. The first may lack images. A continuation's includes output."""
        if not self.record.continued_from or not self._text_tokens:
            self._text_tokens, self._prompt_tokens = text_tokens, prompt_tokens

    def prefilled(self, report: Report, prefill_worker: str | None) -> None:
        self._report, self.record.prefill_worker = report, prefill_worker or self.record.home_worker
        self.record.transferred_tokens = report.transferred_tokens
        self.waited_from(report.cached_tokens)
        if report.text_tokens:
            self.counted(report.text_tokens)
        self._correct(report.cached_tokens, report.prompt_tokens)

    def doubt_cached_tokens(self) -> None:
        """Of several choices, an engine may report one that found what another had just computed."""
        assert self._match is not None
        prompt, computed = self._estimate(self._match)
        self.waited_from(max(0, prompt - computed))

    def first_token(self, reply: Reply) -> None:
        self._reply = reply
        self.record.seconds.first_token = self.record.seconds.first_token or self._elapsed_s()

    def replied(self, reply: Reply) -> None:
        record, self._reply = self.record, reply
        record.prompt_tokens, record.completion_tokens = (
            reply.usage.get("prompt_tokens"),
            reply.usage.get("completion_tokens"),
        )
        if reply.cached_tokens is not None:
            record.waited_tokens = reply.computed_tokens
            record.ahead_tokens = self._ahead_tokens(reply.cached_tokens)
            self._correct(reply.cached_tokens, record.prompt_tokens)
        record.floor_tokens = record.prompt_tokens and self._floor_tokens(record.prompt_tokens)
        record.status = 200

    @contextmanager
    def open(self) -> Iterator[None]:
        """The record is complete after this, however the request ended."""
        try:
            yield
        except Exception as error:
            known = error if isinstance(error, ApiError) else ApiError(500, "")
            self.record.status, self.record.limit = known.status, known.limit
            raise
        finally:
            self._close()

    def _close(self) -> None:
        record, seconds = self.record, self.record.seconds
        seconds.total = self._elapsed_s()
        if self._reply and record.status != 200:
            record.completion_tokens = self._output_tokens()
        if diagnosis := self._diagnosis:
            record.cause, record.detail = diagnosis.cause, diagnosis.detail
            if diagnosis.changed is not None:
                record.changed_message = Change(
                    diagnosis.changed, self._turn.body["messages"][diagnosis.changed]["role"]
                )
        if seconds.first_token is not None and seconds.routing is not None:
            seconds.decode = _rounded(seconds.total - seconds.first_token)
            seconds.prefill = at_worker_s = _rounded(seconds.first_token - seconds.routing - self._waited_s)
            if report := self._report:
                seconds.prefill, seconds.transfer = _rounded(report.compute_s), _rounded(report.transfer_s)
                seconds.queue = _rounded(max(0, at_worker_s - seconds.prefill - seconds.transfer))
        if self._queue_s:
            seconds.queue = _rounded((seconds.queue or 0) + self._queue_s)

    @property
    def _waited_s(self) -> float:
        return self._queue_s + (self.record.seconds.room or 0)

    def _prompt_counts(self, match: Match) -> tuple[int, int]:
        """The prompt's tokens, and the computed ones: all of them, if the engine does not say."""
        prompt, computed = self.record.prompt_tokens, self.record.waited_tokens
        if prompt is None:
            return self._estimate(match)
        return prompt, prompt if computed is None else computed

    def _estimate(self, match: Match) -> tuple[int, int]:
        """The match alone would not do, since it leaves out reasoning."""
        prompt = self._prompt_tokens or max(match.tokens, self._text_tokens)
        if self._report:
            return prompt, prompt - self.expected_cached_tokens(prompt)
        cached = min(self.expected_cached_tokens(prompt), match.previous.tokens if match.previous else 0)
        if (diagnosis := self._diagnosis) and diagnosis.cause not in ("hit", "first-turn"):
            first_unshared = self._turn.chain.start + match.shared_messages
            if diagnosis.changed is None or diagnosis.changed < first_unshared:
                cached = min(cached, diagnosis.min_cached)
        # The turn before may have been padded with white space, which recognition ignores.
        return prompt, max(prompt - cached, min(prompt, match.tokens - match.shared_tokens))

    def _floor_tokens(self, prompt_tokens: int) -> int:
        """Counted where the history is as its worker last saw it, and otherwise estimated from the new messages."""
        chain = self._turn.chain
        if not chain.replies:
            return prompt_tokens
        if self._unchanged_tokens and self._unchanged_tokens < prompt_tokens:
            return prompt_tokens - self._unchanged_tokens
        new_bytes = chain.tip.size - chain.links[chain.replies[-1]].size
        return min(prompt_tokens, new_bytes // BYTES_PER_TOKEN + _FRAME_TOKENS)

    def _ahead_tokens(self, cached_tokens: int) -> int:
        match = self._match
        if match is None or match.previous is None or match.relation is not Relation.NEXT:
            return 0
        missed = max(0, match.previous.held_tokens - cached_tokens)
        return max(0, match.previous.ahead_tokens - missed)

    def _output_tokens(self) -> int:
        counted, reply = self.record.completion_tokens, self._reply
        if reply is None:
            return 0
        if counted is None:
            with suppress(*FAILURES):  # A chunk that was passed on unparsed may be a bad one.
                reply.parse_pending()
            size = len(msgspec.json.encode(reply.messages or reply.texts))
            return max(reply.chunks, size // BYTES_PER_TOKEN - _FRAME_TOKENS)
        return counted

    def _correct(self, cached_tokens: int, prompt_tokens: int | None) -> None:
        self._diagnosis = self._diagnosis and self._diagnosis.given(cached_tokens, prompt_tokens)

    def _elapsed_s(self) -> float:
        return _rounded(time.monotonic() - self._opened_at)


def _rounded(seconds: float) -> float:
    return round(seconds, 4)
