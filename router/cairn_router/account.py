"""Keeping one request's record, as the request goes along. Pure, but for the clock."""

import time

from cairn_router.causes import Diagnosis
from cairn_router.editor import Draft
from cairn_router.lineage import Lineage
from cairn_router.reply import Reply
from cairn_router.turn import Turn
from cairn_store.requests import Change, RequestRecord
from cairn_worker.wire import Report

CLIENT_LEFT = 499


class Account:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._record = RequestRecord(turn.id, turn.time, turn.team, turn.deployment.model, CLIENT_LEFT)
        self._diagnosis: Diagnosis | None = None
        self._report: Report | None = None
        self._opened_at = time.monotonic()

    @property
    def headers(self) -> dict[str, str]:
        record = self._record
        cause = self._diagnosis and self._diagnosis.cause
        named = {
            "x-cairn-worker": record.worker,
            "x-cairn-prefill-worker": record.prefill_worker,
            "x-cairn-cache": cause,
        }
        return {name: value for name, value in named.items() if value}

    def sent(self, worker: str, lineage: Lineage, draft: Draft, diagnosis: Diagnosis) -> None:
        """Another attempt starts it afresh. The time of those that failed counts as routing."""
        record = self._record
        record.conversation, record.worker, record.prefill_worker = lineage.conversation, worker, None
        record.previous_worker = lineage.succeeds.worker if lineage.succeeds else None
        record.restored_messages = draft.restored_messages
        record.seconds.routing, record.seconds.first_token = self._elapsed_s(), None
        self._diagnosis, self._report = diagnosis, None

    def prefilled(self, report: Report, prefill_worker: str | None) -> None:
        self._report, self._record.prefill_worker = report, prefill_worker
        self._correct(report.cached_tokens)

    def first_token(self) -> None:
        self._record.seconds.first_token = self._record.seconds.first_token or self._elapsed_s()

    def replied(self, reply: Reply) -> None:
        record = self._record
        record.prompt_tokens, record.completion_tokens = (
            reply.usage.get("prompt_tokens"),
            reply.usage.get("completion_tokens"),
        )
        if reply.cached_tokens is not None:
            record.waited_tokens = reply.computed_tokens
            self._correct(reply.cached_tokens)

    def closed(self, status: int) -> RequestRecord:
        record, seconds = self._record, self._record.seconds
        record.status, seconds.total = status, self._elapsed_s()
        if diagnosis := self._diagnosis:
            record.cause, record.detail = diagnosis.cause, diagnosis.detail
            if diagnosis.changed is not None:
                record.changed_message = Change(
                    diagnosis.changed, self._turn.body["messages"][diagnosis.changed]["role"]
                )
        if seconds.first_token is not None and seconds.routing is not None:
            seconds.decode = round(seconds.total - seconds.first_token, 4)
            seconds.prefill = at_worker_s = round(seconds.first_token - seconds.routing, 4)
            if report := self._report:
                seconds.prefill, seconds.transfer = round(report.compute_s, 4), round(report.transfer_s, 4)
                seconds.queue = round(max(0, at_worker_s - seconds.prefill - seconds.transfer), 4)
        return record

    def _correct(self, cached_tokens: int) -> None:
        self._diagnosis = self._diagnosis and self._diagnosis.given(cached_tokens)

    def _elapsed_s(self) -> float:
        return round(time.monotonic() - self._opened_at, 4)
