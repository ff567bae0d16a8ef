"""What each router needs of an autoscaled model's pools, for the operator."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import msgspec

from cairn_store.connection import PREFIX, Connection

SHARE_S = 1

_KEY = PREFIX + "demand:"
_LEASE_S = 5

_WRITE = f"""
redis.call('HSET', KEYS[1], ARGV[1], redis.call('TIME')[1] .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], {_LEASE_S})
"""
_READ = f"""
local now, flat, live = redis.call('TIME')[1], redis.call('HGETALL', KEYS[1]), {{}}
for at = 1, #flat, 2 do
  local written, demand = flat[at + 1]:match('^(%d+) (.*)')
  if now - written < {_LEASE_S} then table.insert(live, demand) else redis.call('HDEL', KEYS[1], flat[at]) end
end
return live
"""


class Demand(msgspec.Struct, frozen=True):
    """Amounts are by role, and in what fills one worker, or one data-parallel rank."""

    in_use: bool = False
    """It has a request, or has just had one."""
    own: dict[str, float] = {}
    """Of this router's requests."""
    shared: dict[str, float] = {}
    """What all routers see alike: the memory that conversations hold."""
    live_tokens: dict[str, int] = {}
    """By worker, of the conversations that would have to move if it went."""

    def need(self, role: str) -> float:
        return self.own.get(role, 0) + self.shared.get(role, 0)

    @classmethod
    def of_all(cls, routers: Sequence[Self]) -> Self:
        own, shared, tokens = dict[str, float](), dict[str, float](), Counter[str]()
        for router in routers:
            own |= {role: own.get(role, 0) + amount for role, amount in router.own.items()}
            shared |= {role: max(shared.get(role, 0), amount) for role, amount in router.shared.items()}
            tokens.update(router.live_tokens)
        return cls(any(router.in_use for router in routers), own, shared, dict(tokens))


async def publish_demand(connection: Connection, deployment_id: str, router: str, demand: Demand) -> None:
    await connection.run(_WRITE, router, msgspec.json.encode(demand), keys=[_KEY + deployment_id])


async def read_demand(connection: Connection, deployment_id: str) -> Demand | None:
    """None if no router has told of it lately."""
    found = await connection.run(_READ, keys=[_KEY + deployment_id])
    return Demand.of_all([msgspec.json.decode(one, type=Demand) for one in found]) if found else None
