"""Which conversation sits in which slot of a stock llama.cpp server, as all routers see it."""

import time
from dataclasses import dataclass

from cairn_store.connection import PREFIX, Connection

_TTL_S = 24 * 3600

# A slot's time of last use lies in the future while it is leased.
_TAKE = """
local owners, used = KEYS[1], KEYS[2]
local conversation, parent, slots, now = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local chosen, lowest
for slot = 0, slots - 1 do
  local rank = tonumber(redis.call('HGET', used, slot) or 0)
  if rank <= now then
    local owner = redis.call('HGET', owners, slot)
    if owner == conversation then rank = -2 elseif owner == parent then rank = -1 end
    if not chosen or rank < lowest then chosen, lowest = slot, rank end
  end
end
if not chosen then return nil end
redis.call('HSET', owners, chosen, conversation)
redis.call('HSET', used, chosen, now + ARGV[5])
redis.call('EXPIRE', owners, ARGV[6])
redis.call('EXPIRE', used, ARGV[6])
return {chosen, lowest < 0 and 1 or 0}
"""


@dataclass(frozen=True)
class Seat:
    slot: int
    kept: bool
    """No other conversation has sat here since this one, or its parent, did."""


class Seats:
    def __init__(self, connection: Connection, worker: str) -> None:
        self._connection = connection
        self._owners = f"{PREFIX}slot-owners:{worker}"
        self._used = f"{PREFIX}slot-used:{worker}"

    async def take(self, conversation: str, parent: str | None, slots: int, lease_s: float) -> Seat | None:
        """Its own slot, or else its parent's, or else the one that has been idle longest. None if all are leased."""
        arguments = (conversation, parent or "", slots, time.time(), lease_s, _TTL_S)
        taken = await self._connection.run(_TAKE, *arguments, keys=(self._owners, self._used))
        return Seat(taken[0], bool(taken[1])) if taken else None

    async def lease(self, seat: Seat, lease_s: float) -> None:
        """Hold the seat for this much longer. Zero leaves it, and less than zero backdates that."""
        pipeline = self._connection.redis.pipeline()
        pipeline.hset(self._used, str(seat.slot), str(time.time() + lease_s))
        pipeline.expire(self._used, _TTL_S)
        with self._connection.attempt():
            await pipeline.execute()
