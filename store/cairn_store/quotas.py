"""Teams' quotas, shared by all routers. While Redis does not answer, each router counts for itself.

A limit for a minute is a bucket that holds a minute's worth and refills evenly. All that is stored of one is the
time at which it will be full again. Tokens are charged once they are known, so a bucket can go into debt.
That time means nothing at another rate, so each value of a limit has a bucket of its own.

A monthly budget is checked against the usage that routers record, and so has no bucket.

Redis evicts only keys that expire, so these never do. A field or a member goes when its time has passed.
"""

import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from cairn_store.catalog import TeamEntry
from cairn_store.connection import PREFIX, Connection, StoreUnavailable
from cairn_store.usage import month_key, today

Meter = Literal["requestsPerMinute", "uncachedInputTokensPerMinute", "outputTokensPerMinute"]
Limit = Meter | Literal["concurrentRequests", "tokensPerMonth"]

LEASE_S = 9
"""A request stops counting as concurrent this long after its router last renewed it."""
_MINUTE_S = 60

_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"
_CHARGE = """
local function charge(bucket, seconds)
  local full_at = math.max(now, tonumber(redis.call('HGET', KEYS[1], bucket) or 0)) + seconds
  redis.call('HSET', KEYS[1], bucket, string.format('%.6f', full_at))
  redis.call('PERSIST', KEYS[1])
end
"""
# A request has one lease for each reply that it asks for.
_LEASES = """
local leases = {ARGV[1]}
for choice = 2, tonumber(ARGV[2]) do leases[choice] = ARGV[1] .. ':' .. choice end
"""
_LEASE = f"""
for _, lease in ipairs(leases) do redis.call('ZADD', KEYS[2], now + {LEASE_S}, lease) end
redis.call('PERSIST', KEYS[2])
"""
_BEGIN = f"""{_NOW}{_CHARGE}{_LEASES}
local max_concurrent, budget = tonumber(ARGV[3]), tonumber(ARGV[4])
local spent = budget > 0 and tonumber(redis.call('HGET', KEYS[3], ARGV[5])) or 0
if budget > 0 and spent >= budget then return {{spent}} end
for at = 6, #ARGV, 2 do
  local full_at = tonumber(redis.call('HGET', KEYS[1], ARGV[at]) or 0)
  local wait = full_at + ARGV[at + 1] - now - {_MINUTE_S}
  if wait > 0 then return {{spent, ARGV[at]:match('%a+'), tostring(wait)}} end
end
if max_concurrent > 0 then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  if redis.call('ZCARD', KEYS[2]) + #leases > max_concurrent then return {{spent, 'concurrentRequests', '1'}} end
  {_LEASE}
end
if ARGV[6] and ARGV[6]:match('%a+') == 'requestsPerMinute' then charge(ARGV[6], ARGV[7]) end
return {{spent}}
"""
_RENEW = _NOW + _LEASES + _LEASE
_END = f"""{_NOW}{_CHARGE}{_LEASES}
for _, lease in ipairs(leases) do redis.call('ZREM', KEYS[2], lease) end
for _, bucket in ipairs(redis.call('HKEYS', KEYS[1])) do
  if tonumber(redis.call('HGET', KEYS[1], bucket)) < now then redis.call('HDEL', KEYS[1], bucket) end
end
for at = 3, #ARGV, 2 do charge(ARGV[at], ARGV[at + 1]) end
"""


class Refusal(NamedTuple):
    limit: Limit
    wait_s: float


class _Bucket(NamedTuple):
    meter: Meter
    size: int


class Quotas:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._full_at: defaultdict[tuple[str, _Bucket], float] = defaultdict(float)
        self._running: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """The number of choices of each running request, by team and request id."""
        self._spent: defaultdict[tuple[str, str], int] = defaultdict(int)
        """By team and month, the tokens that Redis last told of, and this router's since."""

    async def begin(self, team: TeamEntry, request_id: str, choices: int = 1) -> Refusal | None:
        """Each choice counts as a request. It also needs room for one token of each kind. A refusal costs nothing."""
        needs = _costs(team, requestsPerMinute=choices, uncachedInputTokensPerMinute=1, outputTokensPerMinute=1)
        month, budget = month_key(today()), team.limits.tokens_per_month or 0
        try:
            limits = (team.limits.concurrent_requests or 0, budget, team.name)
            spent, *answer = await self._connection.run(
                _BEGIN, request_id, choices, *limits, *_flat(needs), keys=[*_keys(team), month]
            )
            self._spent[team.name, month] = spent
            refusal = Refusal(answer[0], float(answer[1])) if answer else None
        except StoreUnavailable:
            refusal = self._local_refusal(team, needs, choices)
        if budget and self._spent[team.name, month] >= budget:
            return Refusal("tokensPerMonth", _rest_of_month_s())
        if refusal is None:
            self._running[team.name][request_id] = choices
            self._charge_locally(team, _costs(team, requestsPerMinute=choices))
        return refusal

    async def renew(self, team: TeamEntry, request_id: str) -> None:
        if choices := self._running[team.name].get(request_id):
            with suppress(StoreUnavailable):
                await self._connection.run(_RENEW, request_id, choices, keys=_keys(team))

    async def end(self, team: TeamEntry, request_id: str, uncached_tokens: int, output_tokens: int) -> None:
        costs = _costs(team, uncachedInputTokensPerMinute=uncached_tokens, outputTokensPerMinute=output_tokens)
        choices = self._running[team.name].pop(request_id)
        self._charge_locally(team, costs)
        self._spent[team.name, month_key(today())] += uncached_tokens + output_tokens
        with suppress(StoreUnavailable):
            await self._connection.run(_END, request_id, choices, *_flat(costs), keys=_keys(team))

    def _local_refusal(self, team: TeamEntry, needs: dict[_Bucket, float], choices: int) -> Refusal | None:
        for bucket, seconds in needs.items():
            if (wait_s := self._full_at[team.name, bucket] + seconds - time.monotonic() - _MINUTE_S) > 0:
                return Refusal(bucket.meter, wait_s)
        max_concurrent, running = team.limits.concurrent_requests, sum(self._running[team.name].values())
        return Refusal("concurrentRequests", 1) if max_concurrent and running + choices > max_concurrent else None

    def _charge_locally(self, team: TeamEntry, costs: dict[_Bucket, float]) -> None:
        for bucket, seconds in costs.items():
            self._full_at[team.name, bucket] = max(time.monotonic(), self._full_at[team.name, bucket]) + seconds


def _costs(team: TeamEntry, **amounts: int) -> dict[_Bucket, float]:
    """For each meter that has a limit, the seconds in which its bucket refills by that amount."""
    limits: dict[Meter, int | None] = {
        "requestsPerMinute": team.limits.requests_per_minute,
        "uncachedInputTokensPerMinute": team.limits.uncached_input_tokens_per_minute,
        "outputTokensPerMinute": team.limits.output_tokens_per_minute,
    }
    buckets = (_Bucket(meter, limit) for meter, limit in limits.items() if limit and meter in amounts)
    return {bucket: amounts[bucket.meter] * _MINUTE_S / bucket.size for bucket in buckets}


def _rest_of_month_s() -> float:
    now = datetime.now(UTC)
    next_month = datetime(now.year, now.month, 1, tzinfo=UTC) + timedelta(days=31)
    return (next_month.replace(day=1) - now).total_seconds()


def _flat(costs: dict[_Bucket, float]) -> list[str]:
    return [part for (meter, size), seconds in costs.items() for part in (f"{meter}:{size}", str(seconds))]


def _keys(team: TeamEntry) -> list[str]:
    return [f"{PREFIX}quota:{team.name}", f"{PREFIX}running:{team.name}"]
