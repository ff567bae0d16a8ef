"""Request records: what each request waited for, and why. They hold none of its text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from cairn_store import shares, usage
from cairn_store.connection import PREFIX, Connection

_REQUEST = PREFIX + "request:"
_RECENT = PREFIX + "requests:"
_REFUSED = PREFIX + "refusals:"

_MAX_REFUSALS_S = 86_400

CLIENT_LEFT = 499
MAX_LISTED = 10_000
"""The limit for each team. Older records are found only by their id."""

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
    "reply-recomputed",
    "hit",
]
TurnKind = Literal["first", "user", "tool"]
Detail = Literal["dropped-by-client", "ahead-off", "ahead-unsupported", "ahead-skipped", "ahead-late"]
"""Why the reasoning was stripped and its prefix not computed ahead."""


class Change(msgspec.Struct, frozen=True):
    index: int
    """The index in the request's `messages`."""
    role: str


class Phases(msgspec.Struct):
    """Seconds. None where the request did not get that far, or its engine does not tell."""

    routing: float | None = None
    room: float | None = None
    """Waiting for room in a full KV cache."""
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
    turn: TurnKind = "first"
    limit: str | None = None
    """The limit that a 429 named."""
    conversation: str | None = None
    worker: str | None = None
    prefill_worker: str | None = None
    previous_worker: str | None = None
    home_worker: str | None = None
    """The worker that keeps its KV cache, if that is not `worker`."""
    cause: Cause | None = None
    detail: Detail | None = None
    changed_message: Change | None = None
    restored_messages: int = 0
    lost_messages: int = 0
    """Replies that came without their reasoning, which the model would see, and that Redis did not have."""
    prompt_tokens: int | None = None
    waited_tokens: int | None = None
    floor_tokens: int | None = None
    ahead_tokens: int = 0
    transferred_tokens: int = 0
    completion_tokens: int | None = None
    client_request_id: str | None = None
    trace_id: str | None = None
    fallback_for: str | None = None
    """The model that was asked for, and had no worker."""
    continued_from: tuple[str, ...] = ()
    """The workers that failed after they had written a part of the reply."""
    seconds: Phases = msgspec.field(default_factory=Phases)


_SAVE = f"""{usage.ADD_LUA}
local team, id, record, ttl_s, usage, time, limit = unpack(ARGV)
if usage ~= '' then add_usage(usage) end
redis.call('SET', '{_REQUEST}' .. id, record)
keep(team, '{_REQUEST}' .. id, ttl_s)
if limit then
  local counts, minute = '{_REFUSED}' .. team, math.floor(time / 60)
  ttl_s = math.max(redis.call('TTL', counts), math.min(ttl_s, {_MAX_REFUSALS_S}))
  if redis.call('HINCRBY', counts, minute .. ' ' .. limit, 1) == 1 then
    for _, field in ipairs(redis.call('HKEYS', counts)) do
      if tonumber(field:match('^%d+')) < minute - ttl_s / 60 then redis.call('HDEL', counts, field) end
    end
  end
  keep(team, counts, ttl_s)
else
  local recent = '{_RECENT}' .. team
  redis.call('ZADD', recent, time, id)
  redis.call('ZREMRANGEBYRANK', recent, 0, {-MAX_LISTED - 1})
  keep(team, recent, math.max(redis.call('TTL', recent), ttl_s))
end
make_room(team)
"""
_SAVE_LISTED, _SAVE_REFUSAL = shares.lua_for("requests") + _SAVE, shares.lua_for("refusals") + _SAVE


async def save_request(connection: Connection, record: RequestRecord, ttl_s: int, usage_entry: bytes = b"") -> None:
    arguments = (record.team, record.id, msgspec.json.encode(record), ttl_s, usage_entry, record.time)
    # A client that retries refusals without pause would push out all other records, so those are kept apart.
    if record.limit:
        await connection.run(_SAVE_REFUSAL, *arguments, record.limit)
    else:
        await connection.run(_SAVE_LISTED, *arguments)


async def list_requests(
    connection: Connection, teams: Iterable[str], since: float, limit: int, *, fair: bool = False
) -> list[RequestRecord]:
    """The teams' newest records, the newest first. If `fair`, the teams share the limit equally."""
    pipeline = connection.redis.pipeline(transaction=False)
    for team in teams:
        pipeline.zrevrangebyscore(_RECENT + team, "+inf", since, start=0, num=limit, withscores=True)
    async with connection.attempt():
        of_each = await pipeline.execute()
        found = sorted((fair * place, -time, name) for own in of_each for place, (name, time) in enumerate(own))
        documents = await connection.redis.mget([_REQUEST + name for *_, name in found[:limit]]) if found else []
    records = [msgspec.json.decode(document, type=RequestRecord) for document in documents if document]
    return sorted(records, key=lambda record: -record.time)


async def count_refusals(connection: Connection, teams: Sequence[str], since: float) -> Counter[tuple[str, str]]:
    """The 429s by team and limit, from the minute of `since`."""
    pipeline = connection.redis.pipeline(transaction=False)
    for team in teams:
        pipeline.hgetall(_REFUSED + team)
    async with connection.attempt():
        of_each = await pipeline.execute()
    counts = Counter[tuple[str, str]]()
    for team, fields in zip(teams, of_each, strict=True):
        for field, count in fields.items():
            minute, limit = field.split()
            if int(minute) >= since // 60:
                counts[team, limit] += int(count)
    return counts


async def read_request(connection: Connection, request_id: str) -> RequestRecord | None:
    async with connection.attempt():
        document = await connection.redis.get(_REQUEST + request_id)
    return msgspec.json.decode(document, type=RequestRecord) if document else None
