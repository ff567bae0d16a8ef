"""The replies that were given, for restoration. They are the only conversation text in Redis."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cairn_prompt.canonical import digest
from cairn_prompt.chain import Chain
from cairn_prompt.restoration import Said
from cairn_store.connection import PREFIX, Connection

_REPLY = PREFIX + "reply:"
_CALL = PREFIX + "call:"

# A key that different replies share is emptied, and stays so.
_SAVE = f"""
local link, call, mark, spelling, reasoning, ttl_s = unpack(ARGV)
local key = '{_REPLY}' .. link
local known = redis.call('HGET', key, 'mark')
if known and known ~= mark then mark, spelling, reasoning = '', '', '' end
if spelling == '' and mark ~= '' then
  redis.call('HSET', key, 'mark', mark)
else
  redis.call('HSET', key, 'mark', mark, 'spelling', spelling, 'reasoning', reasoning)
end
redis.call('EXPIRE', key, ttl_s)
if call ~= '' then
  known = redis.call('GET', '{_CALL}' .. call)
  redis.call('SET', '{_CALL}' .. call, (known and known ~= link) and '' or link, 'EX', ttl_s)
end
"""

_FIND = f"""
local found = {{}}
for index, wanted in ipairs(cjson.decode(ARGV[1])) do
  local link, call, with_reasoning = unpack(wanted)
  local key = '{_REPLY}' .. link
  if redis.call('EXPIRE', key, ARGV[2]) == 0 and call ~= '' then
    key = '{_REPLY}' .. (redis.call('GETEX', '{_CALL}' .. call, 'EX', ARGV[2]) or '')
    redis.call('EXPIRE', key, ARGV[2])
  end
  found[index] = {{redis.call('HGET', key, 'spelling'), with_reasoning and redis.call('HGET', key, 'reasoning')}}
end
return found
"""


_decode_said = msgspec.json.Decoder(Said).decode


class Wanted(NamedTuple):
    position: int
    with_reasoning: bool


class Replies:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def save(self, chain: Chain, said: Said, ttl_s: int, *, restorable: bool = True) -> None:
        """The chain ends with the reply. Unless that is `restorable`, only a digest is kept, to tell it from others."""
        spelling, reasoning = map(msgspec.json.encode, (replace(said, reasoning={}), said.reasoning))
        parts = (spelling, reasoning) if restorable else (b"", b"")
        self._connection.post(_SAVE, *_names(chain, len(chain.links) - 1), digest(spelling), *parts, ttl_s)

    async def find(self, chain: Chain, wanted: Sequence[Wanted], ttl_s: int) -> list[Said | None]:
        """Those that are found are kept for `ttl_s` more."""
        query = [(*_names(chain, position), with_reasoning) for position, with_reasoning in wanted]
        found = await self._connection.run(_FIND, msgspec.json.encode(query), ttl_s)
        return [_said(*parts) for parts in found]


def _names(chain: Chain, position: int) -> tuple[str, str]:
    """Its link and, for after an edit further back, a tool call's exchange."""
    link = chain.links[position]
    return link.digest, chain.exchange(position) if link.reply == "call" else ""


def _said(spelling: str | None, reasoning: str | None) -> Said | None:
    if not spelling:
        return None
    said = _decode_said(spelling)
    return replace(said, reasoning=msgspec.json.decode(reasoning)) if reasoning else said
