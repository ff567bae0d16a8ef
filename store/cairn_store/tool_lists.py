"""The tools that a conversation declared, for when it comes back without them. Conversations share one copy."""

import msgspec

from cairn_prompt import Json
from cairn_store import shares
from cairn_store.connection import PREFIX, Connection

_TOOLS = PREFIX + "tools:"

_KEEP = f"""{shares.lua_for("conversations")}
local team, ttl_s, tools = unpack(ARGV)
if tools then redis.call('SET', KEYS[1], tools) end
local kept = keep(team, KEYS[1], ttl_s)
make_room(team)
return kept
"""


class ToolLists:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def keep(self, team: str, name: str, tools: list[Json], ttl_s: int) -> None:
        """A list is long and seldom new, so it is sent only if Redis lacks it."""
        if not await self._connection.run(_KEEP, team, ttl_s, keys=[_TOOLS + name]):
            await self._connection.run(_KEEP, team, ttl_s, msgspec.json.encode(tools), keys=[_TOOLS + name])

    async def find(self, team: str, name: str) -> list[Json] | None:
        async with self._connection.large_reads[team], self._connection.attempt():
            document = await self._connection.redis.get(_TOOLS + name)
        return msgspec.json.decode(document, type=list[Json]) if document else None
