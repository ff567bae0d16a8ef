"""Usage for charge-back: requests and tokens by day, team, key, model and user.

Redis evicts only keys that expire, so these never do. `usage-expiry` has the day on which Cairn deletes each.
A caller chooses its `user`, so those rows are kept apart, within their team's share. The totals never need them.
"""

from collections.abc import AsyncIterator, Sequence
from datetime import UTC, date, datetime
from typing import Self

import msgspec

from cairn_store import shares
from cairn_store.connection import PREFIX, Connection

DIMENSIONS = ("day", "team", "key", "model", "user")
COUNTS = ("requests", "cached_tokens", "computed_tokens", "output_tokens")
KEPT_DAYS, USERS_KEPT_DAYS = 400, 62
MAX_USER_ROWS = 500
"""For each team and day."""
MAX_TOTALS_BYTES = 128 * 2**10
"""For each team and day: over a thousand usual rows. Whoever owns a model chooses its names."""
OTHER_USERS = OTHER_MODELS = "(other)"
MAX_BATCH = 200
"""The most entries for one script, which blocks Redis."""

_TOTALS, _USERS, _MONTH, _EXPIRY, _SEEN = (
    f"{PREFIX}usage{kind}" for kind in (":", "-users:", "-month:", "-expiry", "-seen:")
)
_SEEN_BYTES, _SEEN_S = 8192, 86_400
_DAYS_AT_ONCE, _DAYS_WITH_USERS_AT_ONCE = 200, 4

ADD_LUA = f"""
local function count_against_share(team, key)
  {shares.lua_for("users")}
  keep(team, key, 60)
  redis.call('PERSIST', key)
  make_room(team)
end

local function add_usage(entry)
  local seen, bit, team, day, ordinal, overflow_field, total_field, user_field, counts = unpack(cjson.decode(entry))
  if redis.call('SETBIT', seen, bit, 1) == 1 then return end
  redis.call('EXPIRE', seen, {_SEEN_S})

  local function kept(key, days)
    if redis.call('ZADD', '{_EXPIRY}', 'NX', ordinal + days, key) == 0 then return key end
    for _, old in ipairs(redis.call('ZRANGEBYSCORE', '{_EXPIRY}', 0, ordinal, 'LIMIT', 0, 100)) do
      redis.call('UNLINK', old)
      redis.call('ZREM', '{_EXPIRY}', old)
    end
    return key
  end

  local function add(key, field, max_fields)
    local before = redis.call('HGET', key, field)
    if not before and max_fields and redis.call('HLEN', key) >= max_fields then return end
    local sums = cjson.decode(before or '[0,0,0,0]')
    for at = 1, 4 do sums[at] = string.format('%.0f', sums[at] + counts[at]) end
    redis.call('HSET', key, field, '[' .. table.concat(sums, ',') .. ']')
  end

  local totals = kept('{_TOTALS}' .. team .. ':' .. day, {KEPT_DAYS})
  local is_new = redis.call('HEXISTS', totals, total_field) == 0
  if is_new and (redis.call('MEMORY', 'USAGE', totals, 'SAMPLES', 0) or 0) > {MAX_TOTALS_BYTES} then
    total_field, user_field = overflow_field, overflow_field
  end
  add(totals, total_field)
  if user_field ~= total_field then
    local users = kept('{_USERS}' .. team .. ':' .. day, {USERS_KEPT_DAYS})
    add(users, user_field, {MAX_USER_ROWS})
    count_against_share(team, users)
  end
  local month = kept('{_MONTH}' .. day:sub(1, 7), {KEPT_DAYS})
  redis.call('HINCRBY', month, team, string.format('%.0f', counts[3] + counts[4]))
end
"""
"""Defines `add_usage(entry)`, for the start of a script."""
_ADD = ADD_LUA + "for _, entry in ipairs(ARGV) do add_usage(entry) end"


class Usage(msgspec.Struct, frozen=True):
    day: date
    team: str
    key: str
    """The key's name in its Secret."""
    model: str
    user: str
    requests: int
    cached_tokens: int
    computed_tokens: int
    output_tokens: int

    @property
    def labels(self) -> tuple[date, str, str, str, str]:
        return self.day, self.team, self.key, self.model, self.user

    @property
    def counts(self) -> tuple[int, int, int, int]:
        return self.requests, self.cached_tokens, self.computed_tokens, self.output_tokens

    def plus(self, other: Self, times: int = 1) -> Self:
        sums = (own + times * more for own, more in zip(self.counts, other.counts, strict=True))
        return type(self)(*self.labels, *sums)

    def entry(self, writer: str, number: int) -> bytes:
        """Redis adds each number of a writer once, so an entry whose answer was lost can be sent again."""
        # Each byte's top bit stays clear, so that this value reads as text, like every other.
        byte, place = divmod(number, 7)
        block, bit = byte // _SEEN_BYTES, byte % _SEEN_BYTES * 8 + 1 + place
        any_user = self.user and OTHER_USERS
        labels = ((OTHER_MODELS, any_user), (self.model, any_user), (self.model, self.user))
        fields = (msgspec.json.encode((self.key, model, user)).decode() for model, user in labels)
        seen = f"{_SEEN}{writer}:{block}"
        return msgspec.json.encode((seen, bit, self.team, self.day, self.day.toordinal(), *fields, self.counts))


def today() -> date:
    return datetime.now(UTC).date()


def month_key(day: date) -> str:
    """A hash of each team's computed and output tokens."""
    return f"{_MONTH}{day:%Y-%m}"


async def add_usage(connection: Connection, entries: Sequence[bytes]) -> None:
    for start in range(0, len(entries), MAX_BATCH):
        await connection.run(_ADD, *entries[start : start + MAX_BATCH])


async def read_usage(
    connection: Connection, since: date, until: date = date.max, team: str | None = None, *, users: bool = True
) -> AsyncIterator[Usage]:
    """It reads a few days at a time, so that no other call waits long. Without `users`, all are `OTHER_USERS`."""
    first, last = (day.toordinal() + KEPT_DAYS for day in (since, until))
    async with connection.attempt():
        keys = await connection.redis.zrangebyscore(_EXPIRY, first, last)
    start = _TOTALS if team is None else f"{_TOTALS}{team}:"
    names = [key.removeprefix(_TOTALS) for key in map(str, keys) if key.startswith(start)]
    size = _DAYS_WITH_USERS_AT_ONCE if users else _DAYS_AT_ONCE
    for batch in (names[at : at + size] for at in range(0, len(names), size)):
        # One transaction, since a day's users are taken from its totals.
        pipeline = connection.redis.pipeline()
        for name in batch:
            pipeline.hgetall(_TOTALS + name)
            if users:
                pipeline.hgetall(_USERS + name)
        async with connection.attempt():
            hashes = iter(await pipeline.execute())
        for name in batch:
            for row in _told_apart(_rows(name, next(hashes)), _rows(name, next(hashes)) if users else []):
                yield row


def _rows(name: str, fields: dict[str, str]) -> list[Usage]:
    team, _, day = name.rpartition(":")
    decode, when = msgspec.json.decode, date.fromisoformat(day)
    return [Usage(when, team, *decode(labels), *decode(counts)) for labels, counts in fields.items()]


def _told_apart(totals: list[Usage], named: list[Usage]) -> list[Usage]:
    rest = {(row.key, row.model, row.user): row for row in totals}
    for row in named:
        place = (row.key, row.model, OTHER_USERS)
        if place in rest:
            rest[place] = rest[place].plus(row, -1)
    return [*named, *(row for row in rest.values() if row.requests > 0)]
