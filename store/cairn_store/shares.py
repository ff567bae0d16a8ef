"""Each team's share of Redis's memory.

Redis evicts without regard to whose key it is, so Cairn stays below `maxmemory` and evicts for itself. Every key that
a request can create is counted against its team, in one of the pools. When a pool is full, the team that holds the
most of it loses the key that it used least recently. So a team can fill a pool that is free, and always keeps an
equal share of one that is not.
"""

from typing import Literal

from cairn_store.connection import PREFIX

Pool = Literal["replies", "histories", "conversations", "requests", "refusals", "users"]

# The rest is for the catalog, quotas, workers' records and Redis's own buffers.
_FRACTIONS: dict[Pool, float] = {
    "replies": 0.4,
    "histories": 0.06,
    "conversations": 0.15,
    "requests": 0.15,
    "refusals": 0.02,
    "users": 0.02,
}
_BYTES_WITH_NO_MAXMEMORY = 2**30
_IDLE_REDIS_BYTES = 2 * 2**20
# What MEMORY USAGE leaves out: the key's expiry, and its two entries here.
_KEY_OVERHEAD_BYTES = 300
# Scripts block Redis, so each removes no more keys than this, unless it takes more to free what it added.
_MAX_REMOVALS = 200

_SHARE = PREFIX + "share:"

_LEDGER = f"""
local share = '{_SHARE}' .. pool
local clock = redis.call('TIME')
-- As text, since Redis is slow to print a number each time that it is passed.
local used_at = clock[1] .. ('00000' .. clock[2]):sub(-6)

local function ledger(team) return share .. ':' .. team .. ':used', share .. ':' .. team .. ':bytes' end

local added = 0

local function charge(team, bytes)
  added = added + bytes
  if tonumber(redis.call('ZINCRBY', share, bytes, team)) <= 0 then redis.call('ZREM', share, team) end
  redis.call('HINCRBY', '{_SHARE}totals', pool, bytes)
end

local function forget(team, key)
  local used, sizes = ledger(team)
  local bytes = redis.call('HGET', sizes, key)
  redis.call('DEL', key)
  redis.call('ZREM', used, key)
  redis.call('HDEL', sizes, key)
  if bytes then charge(team, -bytes) end
end

local function oldest(team) return redis.call('ZRANGE', (ledger(team)), 0, 0)[1] end

local function forget_expired(team)
  for _ = 1, {_MAX_REMOVALS} do
    local key = oldest(team)
    if not key or redis.call('EXISTS', key) == 1 then return end
    forget(team, key)
  end
end

local function keep(team, key, ttl_s)
  if redis.call('EXPIRE', key, ttl_s) == 0 then return false end
  local used, sizes = ledger(team)
  -- A record has up to a dozen fields, and the default of five samples could miss its one large one.
  local bytes = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 16) + {_KEY_OVERHEAD_BYTES}
  local growth = bytes - (redis.call('HGET', sizes, key) or 0)
  redis.call('ZADD', used, used_at, key)
  if growth ~= 0 then
    redis.call('HSET', sizes, key, bytes)
    charge(team, growth)
  end
  return true
end

local function capacity()
  local known = redis.call('GET', share .. ':capacity')
  if known then return tonumber(known) end
  for _, team in ipairs(redis.call('ZRANGE', share, 0, -1)) do forget_expired(team) end
  local memory = tonumber(redis.call('INFO', 'memory'):match('\\nmaxmemory:(%d+)'))
  if memory == 0 then memory = {_BYTES_WITH_NO_MAXMEMORY} end
  local bytes = math.floor(fraction * math.max(memory - {_IDLE_REDIS_BYTES}, memory / 10))
  redis.call('SET', share .. ':capacity', bytes, 'EX', 1)
  return bytes
end

local function make_room(team)
  forget_expired(team)
  local limit, removals = capacity(), 0
  while removals < {_MAX_REMOVALS} or added > 0 do
    if tonumber(redis.call('HGET', '{_SHARE}totals', pool) or 0) <= limit then return end
    local largest = redis.call('ZRANGE', share, -1, -1)[1]
    forget(largest, oldest(largest))
    removals = removals + 1
  end
end
"""


def lua_for(pool: Pool) -> str:
    """The start of a script that writes to this pool. It defines three functions:

    - `keep(team, key, ttl_s)`, after each write or use, sets the key's expiry and counts it. False if it is missing.
    - `forget(team, key)` deletes it.
    - `make_room(team)`, at the end, evicts until the pool fits.
    """
    return f"local pool, fraction = '{pool}', {_FRACTIONS[pool]}{_LEDGER}"
