"""The conversations that hold room in each worker's KV cache, as all routers see them."""

from collections.abc import Sequence

import msgspec

from cairn_store.connection import PREFIX, Connection

_HOLDS = PREFIX + "holds:"
# Longer than any hold.
_TTL_S = 600
_HOLD_BYTES = 300

_EXCHANGE = f"""
local team, now, read, dropped, worker, key = unpack(cjson.decode(ARGV[2]))
local found, count = {{}}, 0
for _, name in ipairs(read) do count = count + redis.call('HLEN', '{_HOLDS}' .. name) end
if count * {_HOLD_BYTES} > tonumber(ARGV[1]) then return team end
for index, name in ipairs(read) do
  local flat, live = redis.call('HGETALL', '{_HOLDS}' .. name), {{}}
  for at = 1, #flat, 2 do
    if tonumber(string.match(flat[at + 1], '[^[,]+')) > now then
      table.insert(live, flat[at + 1])
    else
      redis.call('HDEL', '{_HOLDS}' .. name, flat[at])
    end
  end
  found[index] = '[' .. table.concat(live, ',') .. ']'
end
for _, hold in ipairs(dropped) do redis.call('HDEL', '{_HOLDS}' .. hold[1], hold[2]) end
if worker then
  redis.call('HSET', '{_HOLDS}' .. worker, key, ARGV[3])
  redis.call('EXPIRE', '{_HOLDS}' .. worker, {_TTL_S})
end
return {{'[' .. table.concat(found, ',') .. ']'}}
"""


class Hold(msgspec.Struct, frozen=True, array_like=True, gc=False):
    until: float
    """When it lapses, so that a router or a client that dies holds nothing for good. The script reads this field."""
    conversation: str
    group: str
    """Its team, and then any word that tells the team's groups apart."""
    tokens: int
    prefixes: tuple[tuple[str, int], ...] = ()
    """Ever longer starts that others may share, such as its tools, as digests and tokens. A cache keeps each once."""
    idle_since: float | None = None
    """When its last reply ended. None while a request runs."""
    fleeting: bool = False
    """It is not expected to outlast its request, since its team's tools are too slow to wait for."""
    usual_gap_s: float = 0
    """How long after such a reply the next turn usually comes."""
    parent: str = ""
    """The conversation that a running request builds on, which is its own unless it branches or only starts alike."""
    history_tokens: int = 0
    """What it has in common with that. It counts once for all that go on from there."""
    request: str = ""
    """The request that is running. A conversation can have several."""

    @property
    def key(self) -> str:
        return self.request or self.conversation

    @property
    def prefix_tokens(self) -> int:
        return self.prefixes[-1][1] if self.prefixes else 0

    @property
    def team(self) -> str:
        return self.group.partition(" ")[0]


_decode = msgspec.json.Decoder(list[list[Hold]]).decode


class Holds:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def exchange(
        self,
        now: float,
        read: Sequence[str] = (),
        drop: Sequence[tuple[str, str]] = (),
        put: tuple[str, Hold] | None = None,
        team: str = "",
    ) -> list[list[Hold]]:
        """Reads these workers' holds, then drops holds by their workers and keys, and puts one, in one step."""
        place, hold = ((put[0], put[1].key), put[1]) if put else ((), None)
        arguments = map(msgspec.json.encode, ((team, now, read, drop, *place), hold))
        [found] = await self._connection.read(_EXCHANGE, *arguments)
        return _decode(found)
