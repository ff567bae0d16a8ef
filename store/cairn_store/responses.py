"""Whole replies by their request's id, for clients of the Responses API that send back references in their place."""

from collections.abc import Sequence

import msgspec

from cairn_prompt import Json
from cairn_store import shares
from cairn_store.connection import PREFIX, Connection
from cairn_store.replies import MAX_FOUND_BYTES, REPLY_TTL_S

_SAVE = f"""{shares.lua_for("replies")}
local team, prefix, request, message = unpack(ARGV)
local key = prefix .. request
redis.call('SET', key, message)
keep(team, key, {REPLY_TTL_S})
make_room(team)
"""

_FIND = f"""{shares.lua_for("replies")}
local team, prefix, requests = unpack(ARGV)
local found, room = {{}}, {MAX_FOUND_BYTES}
for index, request in ipairs(cjson.decode(requests)) do
  local key = prefix .. request
  found[index] = room > 0 and keep(team, key, {REPLY_TTL_S}) and redis.call('GET', key)
  room = room - #(found[index] or '')
end
return found
"""


class StoredReplies:
    """Those of one team, under one `cache_salt`."""

    def __init__(self, connection: Connection, team: str, salt_digest: str) -> None:
        scope = f"{team}:{salt_digest}" if salt_digest else team
        self._connection, self._owner = connection, (team, f"{PREFIX}response:{scope}:")

    async def save(self, request_id: str, message: Json) -> None:
        await self._connection.run(_SAVE, *self._owner, request_id, msgspec.json.encode(message))

    async def find(self, request_ids: Sequence[str]) -> dict[str, str]:
        """Each as JSON. Finding a reply renews its expiry."""
        found = await self._connection.run(_FIND, *self._owner, msgspec.json.encode(request_ids))
        return {name: text for name, text in zip(request_ids, found, strict=True) if text}
