"""The exact tokens behind a conversation's record, for engines that cannot be asked what they hold.

A cached prefix is a hint. The engine compares tokens itself, so a stale one only costs time.
"""

from typing import NamedTuple

import msgspec

from cairn_prompt.prefixes import Prefix
from cairn_prompt.splices import Sampled, Splice
from cairn_store import shares
from cairn_store.connection import PREFIX, Connection
from cairn_store.conversations import CONVERSATION

_FLUSHED = PREFIX + "flushed:"
_FLUSHED_TTL_S = 24 * 3600

# A token record is only ever found through its conversation's record, which also says whose it is.
_SAVE = f"""{shares.lua_for("conversations")}
local team = redis.call('HGET', KEYS[1], 'team')
if not team then return end
redis.call('SET', KEYS[2], ARGV[1])
keep(team, KEYS[2], ARGV[2])
make_room(team)
"""

_READ = """
if redis.call('STRLEN', KEYS[2]) > tonumber(ARGV[1]) then return redis.call('HGET', KEYS[1], 'team') or '' end
return redis.call('MGET', unpack(KEYS, 2))
"""


class CachedPrefix(msgspec.Struct, frozen=True, array_like=True):
    """A prefix of the prompt whose KV state a worker holds."""

    holder: str
    """Names one run of one worker."""
    prefix: Prefix
    anchor: bool = False
    """Later turns resume from this prefix, so it is kept when newer ones are dropped."""
    written_tokens: int = 0
    """The holder's count at the time."""


class TokenRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    marks: list[CachedPrefix] = []
    splices: list[Splice] = []
    sampled: Sampled | None = None


class Job(msgspec.Struct, frozen=True, omit_defaults=True):
    """The newest prefill-ahead job. It has a key of its own, because it may end after the next turn does."""

    running: Prefix | None = None
    marks: list[CachedPrefix] = []


class AfterLoop(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is computed of the user's turn after a tool loop. The loop's own steps do not start with it."""

    marks: list[CachedPrefix] = []


class Known(NamedTuple):
    record: TokenRecord = TokenRecord()
    job: Job = Job()
    after_loop: AfterLoop = AfterLoop()


_KEYS = {TokenRecord: PREFIX + "trail:", Job: PREFIX + "trail-job:", AfterLoop: PREFIX + "trail-after-loop:"}


class TokenRecords:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def read(self, conversation: str) -> Known:
        found = await self._connection.read(_READ, keys=[key + conversation for key in (CONVERSATION, *_KEYS.values())])
        return Known(*(msgspec.json.decode(one or "{}", type=kind) for kind, one in zip(_KEYS, found, strict=True)))

    async def save(self, conversation: str, record: TokenRecord | Job | AfterLoop, ttl_s: int) -> None:
        keys = [CONVERSATION + conversation, _KEYS[type(record)] + conversation]
        await self._connection.run(_SAVE, msgspec.json.encode(record), ttl_s, keys=keys)

    async def share_flush(self, url: str, flushed_at: int) -> int:
        """The latest time at which any router stopped trusting this worker's cache, or 0."""
        pipeline = self._connection.redis.pipeline()
        if flushed_at:
            pipeline.zadd(_FLUSHED + url, {"at": flushed_at}, gt=True)
            pipeline.expire(_FLUSHED + url, _FLUSHED_TTL_S)
        pipeline.zscore(_FLUSHED + url, "at")
        async with self._connection.attempt():
            *_, latest = await pipeline.execute()
        return int(latest or 0)
