"""What `previous_response_id` stands for. A record has one request's input and output, and names the one before it."""

from cairn_store import shares
from cairn_store.connection import PREFIX, Connection
from cairn_store.replies import MAX_FOUND_BYTES, REPLY_TTL_S

MAX_RESPONSES = 2000
"""In one history, since a script blocks Redis while it walks them."""

# A pool of their own, so that clients who resend whole histories do not push out their team's reasoning.
_LEDGER = shares.lua_for("histories")

_SAVE = f"""{_LEDGER}
local team, prefix, response, previous, items = unpack(ARGV)
redis.call('HSET', prefix .. response, 'previous', previous, 'items', items)
keep(team, prefix .. response, {REPLY_TTL_S})
make_room(team)
"""

_FIND = f"""{_LEDGER}
local team, prefix, response = unpack(ARGV)
local found, room = {{}}, {MAX_FOUND_BYTES}
while response ~= '' do
  if not keep(team, prefix .. response, {REPLY_TTL_S}) then return {{}} end
  local previous, items = unpack(redis.call('HMGET', prefix .. response, 'previous', 'items'))
  response, room = previous, room - #items
  if room < 0 or #found == {MAX_RESPONSES} then return false end
  found[#found + 1] = items
end
return found
"""


class HistoryTooLong(Exception):
    pass


class Histories:
    """Those of one team, under one `cache_salt`."""

    def __init__(self, connection: Connection, team: str, salt_digest: str) -> None:
        self._connection, self._owner = connection, (team, f"{PREFIX}history:{team}:{salt_digest}:")

    async def save(self, response_id: str, previous_id: str, items: bytes) -> None:
        await self._connection.run(_SAVE, *self._owner, response_id, previous_id, items)

    async def find(self, response_id: str) -> list[str]:
        """The `items` of each record up to this one, oldest first, or none if any is gone. It renews their expiry."""
        found: list[str] | None = await self._connection.run(_FIND, *self._owner, response_id)
        if found is None:
            raise HistoryTooLong(f"{MAX_FOUND_BYTES // 2**20} MiB or {MAX_RESPONSES:,} responses")
        return found[::-1]
