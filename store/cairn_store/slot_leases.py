"""Which conversation holds which slot of a stock llama.cpp server, as all routers see it."""

from dataclasses import dataclass

from cairn_store.connection import PREFIX, Connection

_TTL_S = 24 * 3600

# A slot's time of last use lies in the future while it is leased. The clock is Redis's, since by a router's own a slot
# that another has just released could still look leased.
_LEASE = f"""
local owners, used = KEYS[1], KEYS[2]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local function lease(slot, seconds)
  redis.call('HSET', used, slot, now + seconds)
  redis.call('EXPIRE', used, {_TTL_S})
end
"""

_RENEW = _LEASE + "lease(ARGV[1], ARGV[2])"

_TAKE = f"""{_LEASE}
local conversation, parent, slots, lease_s = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local is_job = ARGV[5] == '1'
local chosen, lowest
for slot = 0, slots - 1 do
  local rank, owner = tonumber(redis.call('HGET', used, slot) or 0), redis.call('HGET', owners, slot)
  if rank <= now then
    if owner == conversation then rank = -2 elseif owner == parent then rank = -1 end
    if not chosen or rank < lowest then chosen, lowest = slot, rank end
  elseif owner == conversation and is_job then
    return nil
  elseif (owner == conversation or owner == parent) and redis.call('HGET', used, slot .. ' job') == '1' then
    return {{slot, 1, 0}}
  end
end
if not chosen then return nil end
redis.call('HSET', owners, chosen, conversation)
redis.call('EXPIRE', owners, {_TTL_S})
redis.call('HSET', used, chosen .. ' job', ARGV[5])
lease(chosen, lease_s)
return {{chosen, lowest < 0 and 1 or 0, 1}}
"""


@dataclass(frozen=True)
class SlotLease:
    slot: int
    kept: bool
    """No other conversation has used the slot since this one, or its parent, did."""
    granted: bool
    """Not while the conversation's own prefill-ahead job has the slot, which is worth waiting for."""


class SlotLeases:
    def __init__(self, connection: Connection, worker: str) -> None:
        self._connection = connection
        self._keys = (f"{PREFIX}slot-owners:{worker}", f"{PREFIX}slot-used:{worker}")

    async def take(
        self, conversation: str, parent: str | None, slots: int, lease_s: float, *, is_job: bool
    ) -> SlotLease | None:
        """Leases the conversation's slot, or else its parent's, or else the longest idle. None if all are leased.

        For a job, also None while its own is leased: one that its turn has overtaken must evict nobody.
        """
        taken = await self._connection.run(
            _TAKE, conversation, parent or "", slots, lease_s, int(is_job), keys=self._keys
        )
        return SlotLease(taken[0], bool(taken[1]), bool(taken[2])) if taken else None

    async def lease(self, lease: SlotLease, lease_s: float) -> None:
        """Holds the slot for this much longer. Zero releases it, and a negative time backdates the release."""
        await self._connection.run(_RENEW, lease.slot, lease_s, keys=self._keys)
