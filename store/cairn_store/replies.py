"""The replies that were given, for restoration. They are the only messages' text in Redis."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cairn_prompt.canonical import digest
from cairn_prompt.chain import Chain
from cairn_prompt.restoration import StoredReply
from cairn_store import shares
from cairn_store.connection import PREFIX, Connection

_REPLY = PREFIX + "reply:"
_CALL = PREFIX + "call:"

REPLY_TTL_S = 72 * 3600
"""People leave a session open over a weekend, and a reply that is gone changes what the model sees."""
MAX_FOUND_BYTES = 8 * 2**20
"""For one request, the newest replies first. No context holds as much, but a history can name a reply many times."""
_BATCH = 500
"""Replies for one script, which blocks Redis."""

# A key that different replies share is emptied, and stays so.
_SAVE = f"""{shares.lua_for("replies")}
local team, link, call, mark, spelling, reasoning, ttl_s = unpack(ARGV)
local key = '{_REPLY}' .. link
local known = redis.call('HGET', key, 'mark')
if known and known ~= mark then mark, spelling, reasoning = '', '', '' end
if spelling == '' and mark ~= '' then
  redis.call('HSET', key, 'mark', mark)
else
  redis.call('HSET', key, 'mark', mark, 'spelling', spelling, 'reasoning', reasoning)
end
keep(team, key, ttl_s)
if call ~= '' then
  known = redis.call('GET', '{_CALL}' .. call)
  redis.call('SET', '{_CALL}' .. call, (known and known ~= link) and '' or link)
  keep(team, '{_CALL}' .. call, ttl_s)
end
make_room(team)
"""

_FIND = f"""{shares.lua_for("replies")}
local team, query, ttl_s = unpack(ARGV)
local found, room, wanted = {{}}, unpack(cjson.decode(query))
for index = #wanted, 1, -1 do
  local link, call, with_reasoning = unpack(wanted[index])
  local key = '{_REPLY}' .. link
  local kept = keep(team, key, ttl_s)
  if not kept and call ~= '' and keep(team, '{_CALL}' .. call, ttl_s) then
    key = '{_REPLY}' .. redis.call('GET', '{_CALL}' .. call)
    kept = keep(team, key, ttl_s)
  end
  local spelling = kept and room > 0 and redis.call('HGET', key, 'spelling')
  local reasoning = spelling and with_reasoning and redis.call('HGET', key, 'reasoning')
  found[index], room = {{spelling, reasoning}}, room - #(spelling or '') - #(reasoning or '')
end
return {{room, found}}
"""


_decode_reply = msgspec.json.Decoder(StoredReply).decode


class ReplyQuery(NamedTuple):
    position: int
    with_reasoning: bool


class Replies:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def save(self, team: str, chain: Chain, stored: StoredReply, ttl_s: int, *, restorable: bool = True) -> None:
        """The chain ends with the reply. Unless that is `restorable`, only a digest is kept, to tell it from others."""
        spelling, reasoning = map(msgspec.json.encode, (replace(stored, reasoning={}), stored.reasoning))
        parts = (spelling, reasoning) if restorable else (b"", b"")
        names = _names(chain, len(chain.links) - 1)
        await self._connection.run(_SAVE, team, *names, digest(spelling), *parts, max(ttl_s, REPLY_TTL_S))

    async def find(self, team: str, chain: Chain, wanted: Sequence[ReplyQuery], ttl_s: int) -> list[StoredReply | None]:
        """Finding a reply renews its expiry."""
        query = [(*_names(chain, position), with_reasoning) for position, with_reasoning in wanted]
        found: list[list[str | None]] = []
        room = MAX_FOUND_BYTES
        async with self._connection.large_reads[team]:
            for start in reversed(range(0, len(query), _BATCH)):
                batch = msgspec.json.encode((room, query[start : start + _BATCH]))
                room, found[:0] = await self._connection.run(_FIND, team, batch, max(ttl_s, REPLY_TTL_S))
        return [_stored_reply(*parts) for parts in found]


def _names(chain: Chain, position: int) -> tuple[str, str]:
    """A reply's link, and for a tool call a second name, which survives an edit further back."""
    link = chain.links[position]
    return link.digest, chain.exchange(position) if link.reply == "call" else ""


def _stored_reply(spelling: str | None, reasoning: str | None) -> StoredReply | None:
    if not spelling:
        return None
    stored = _decode_reply(spelling)
    return replace(stored, reasoning=msgspec.json.decode(reasoning)) if reasoning else stored
