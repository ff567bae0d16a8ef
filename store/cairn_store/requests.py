"""Request records: what each request waited for, and why. They hold none of its text."""

from typing import Literal

import msgspec

from cairn_store.connection import PREFIX, Connection

_REQUEST = PREFIX + "request:"

Cause = Literal[
    "first-turn",
    "unknown",
    "settings-changed",
    "tools-changed",
    "system-changed",
    "history-edited",
    "worker-lost",
    "evicted",
    "moved",
    "reasoning-stripped",
    "hit",
]
Detail = Literal["dropped-by-client", "ahead-off", "ahead-unsupported", "ahead-skipped", "ahead-late"]
"""Why the reasoning was stripped and its prefix not computed ahead."""


class Change(msgspec.Struct, frozen=True):
    index: int
    """In the request's `messages`."""
    role: str


class Phases(msgspec.Struct):
    """Seconds. None where the request did not get that far, or its engine does not tell."""

    routing: float | None = None
    queue: float | None = None
    transfer: float | None = None
    prefill: float | None = None
    decode: float | None = None
    first_token: float | None = None
    total: float | None = None


class RequestRecord(msgspec.Struct):
    id: str
    time: float
    team: str
    model: str
    status: int
    conversation: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    previous_worker: str | None = None
    cause: Cause | None = None
    detail: Detail | None = None
    changed_message: Change | None = None
    restored_messages: int = 0
    prompt_tokens: int | None = None
    waited_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: Phases = msgspec.field(default_factory=Phases)


async def save_request(connection: Connection, record: RequestRecord, ttl_s: int) -> None:
    with connection.attempt():
        await connection.redis.set(_REQUEST + record.id, msgspec.json.encode(record), ex=ttl_s)


async def read_request(connection: Connection, request_id: str) -> RequestRecord | None:
    with connection.attempt():
        document = await connection.redis.get(_REQUEST + request_id)
    return msgspec.json.decode(document, type=RequestRecord) if document else None
