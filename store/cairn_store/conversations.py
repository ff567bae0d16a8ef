"""Conversation records: where each one's checkpoints are, and the digests that lead to it.

A record is a hint. Workers check the tokens before they reuse anything, so a stale one only costs time.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from cairn_prompt.fingerprint import Fingerprint
from cairn_store import shares
from cairn_store.connection import PREFIX, Connection
from cairn_store.loads import SHARE_S

_NAME = PREFIX + "name:"
CONVERSATION = PREFIX + "conversation:"
_LIVE = PREFIX + "live:"
_ONE_OFFS = PREFIX + "one-offs:"
_PLACED = PREFIX + "placed:"
# Beyond this many conversations on one worker, the count no longer changes where a conversation goes.
_MAX_COUNTED = 1000
_SHARE = shares.lua_for("conversations")


class Conversation(msgspec.Struct, frozen=True):
    id: str
    worker: str
    tip: str
    """The link that the next turn will extend. While a turn runs it is that request's id, which nothing extends."""
    boot: str = ""
    """Which start of the worker's process holds the checkpoints."""
    helpers: str = ""
    """Other workers that hold earlier checkpoints, separated by spaces."""
    tokens: int = 0
    size: int = 0
    asked: str = ""
    """The link of the request that got the newest reply. Empty while a turn runs."""
    head: str = ""
    """The link of its settings, tools and system prompt."""
    seen: Fingerprint | None = None
    """What the worker holds: the newest request and its reply, or the prefix that was computed ahead."""
    held_tokens: int = 0
    """How much of that the next turn is sure to find, unless it was evicted."""
    ahead_tokens: int = 0
    """How many of the held tokens, at their end, prefill ahead computed."""
    anchor_tokens: int = 0
    """The tokens up to the newest user message, which stripping the reasoning after it leaves as they are."""
    aside_until: float = 0
    """Until this time the conversation counts as a sub-agent's, and gives way to the one that started it."""
    opening: int = 0
    """How many messages it began with. Replies among those were not written for it, and may be examples."""
    ahead_skipped: bool = False
    """No next turn was expected, so there was no prefill ahead."""
    prefilling: str = ""
    """The prefill worker of a request that its client left. It holds what was computed, for when that is resent."""
    ended_at: float = 0
    """When the newest reply ended."""
    awaited: str = ""
    """What the next turn waits for: which tool, or whose answer. It holds no text."""
    attended: bool = False
    """A person sent its newest user message."""
    written_tokens: int = 0
    """The worker's `Status.written_tokens`, when it last used this conversation's KV cache."""
    ahead: int | None = None
    """How far its prefill-ahead job was, if one was running when this was read."""


_decode_seen = msgspec.json.Decoder(Fingerprint | None).decode

_FIND = f"""
for name in string.gmatch(ARGV[2], '%S+') do
  local id = redis.call('GET', '{_NAME}' .. name)
  if id then
    local key = '{CONVERSATION}' .. id
    if redis.call('HSTRLEN', key, 'seen') > tonumber(ARGV[1]) then return redis.call('HGET', key, 'team') or '' end
    local record = redis.call('HGETALL', key)
    if #record > 0 then return {{name, record}} end
  end
end
"""

_BEGIN = f"""{_SHARE}
local turn, period, known_ms = unpack(cjson.decode(ARGV[1]))
if turn.leaves then
  local worker, id = unpack(turn.leaves)
  if redis.call('ZREM', '{_LIVE}' .. worker, id) == 0 then redis.call('ZREM', '{_ONE_OFFS}' .. worker, id) end
end

local placed = '{_PLACED}' .. period
local best, least = turn.options[1], math.huge
if #turn.options > 1 then
  local after_now = '(' .. turn.now
  local function count(set) return redis.call('ZCOUNT', set, after_now, '+inf') end
  local names = {{}}
  for index, option in ipairs(turn.options) do names[index] = option.worker end
  local newer = redis.call('HMGET', placed, unpack(names))
  local older = redis.call('HMGET', '{_PLACED}' .. (period - 1), unpack(names))
  for index, option in ipairs(turn.options) do
    local unseen_ms = (newer[index] or 0) + (older[index] or 0) - known_ms[index]
    local cost = option.cost_s + math.max(0, unseen_ms) / 1000
    if turn.crowding_s and cost < least then
      local one_offs = count('{_ONE_OFFS}' .. option.worker) * (turn.one_off and 1 or 1e-6)
      cost = cost + turn.crowding_s * (count('{_LIVE}' .. option.worker) + one_offs)
    end
    if cost < least then best, least = option, cost end
  end
end
local chosen = best.worker
if redis.call('HINCRBY', placed, chosen, best.work_ms) == best.work_ms then redis.call('EXPIRE', placed, 2) end

local set = (turn.one_off and '{_ONE_OFFS}' or '{_LIVE}') .. chosen
if not turn.leaves then redis.call('ZREMRANGEBYSCORE', set, '-inf', turn.now) end
redis.call('ZADD', set, turn.now + turn.live_s, turn.id)
redis.call('ZREMRANGEBYRANK', set, 0, {-_MAX_COUNTED - 1})
redis.call('EXPIRE', set, turn.live_s)

local key = '{CONVERSATION}' .. turn.id
if redis.call('HSETNX', key, 'worker', chosen) == 0 then redis.call('HDEL', key, 'ahead') end
redis.call('HSET', key, 'id', turn.id, 'team', turn.team, 'tip', turn.request, 'asked', '')
keep(turn.team, key, turn.ttl_s)
local session = turn.session and '{_NAME}' .. turn.session
if session and not (turn.one_off and redis.call('EXISTS', session) == 1) then
  redis.call('SET', session, turn.id)
  keep(turn.team, session, turn.ttl_s)
end
make_room(turn.team)
return chosen
"""

# One field costs Redis far less than a dozen. The other scripts set single fields, which override those in `saved`.
_SAVE = f"""{_SHARE}
local team, id, worker, tip, saved, seen, ttl_s, names, dropped, running = unpack(ARGV)
local key = '{CONVERSATION}' .. id
if running ~= '' and redis.call('HGET', key, 'tip') ~= running then return end
redis.call('DEL', key)
redis.call('HSET', key, 'team', team, 'worker', worker, 'tip', tip, 'saved', saved, 'seen', seen)
keep(team, key, ttl_s)
for name in string.gmatch(dropped, '%S+') do
  if redis.call('GET', '{_NAME}' .. name) == id then forget(team, '{_NAME}' .. name) end
end
for name in string.gmatch(names, '%S+') do
  redis.call('SET', '{_NAME}' .. name, id)
  keep(team, '{_NAME}' .. name, ttl_s)
end
make_room(team)
"""

_TIP = "return redis.call('HGET', KEYS[1], 'tip')"

_NOTE_AHEAD = """
if redis.call('HGET', KEYS[1], 'tip') ~= ARGV[1] then return 0 end
redis.call('HDEL', KEYS[1], 'ahead')
if #ARGV > 1 then redis.call('HSET', KEYS[1], unpack(ARGV, 2)) end
return 1
"""


class WorkerOption(msgspec.Struct, frozen=True):
    worker: str
    cost_s: float
    """The cost as this router sees it. Redis adds the work that other routers have just placed there."""
    work_ms: int
    """The work that this turn would add to the worker."""


class TurnStart(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    team: str
    request: str
    options: list[WorkerOption]
    """The turn goes to the cheapest; of equals, to the first."""
    crowding_s: float = 0
    """What each live conversation on a worker adds to its cost."""
    live_s: int
    ttl_s: int
    one_off: bool = False
    """One-off requests are spread too, as any may become a conversation. For conversations they only break ties."""
    session: str | None = None
    """A one-off request does not take the session's name from another conversation."""
    leaves: tuple[str, str] | None = None
    """A worker, and the conversation that no longer counts as live on it."""
    now: float = msgspec.field(default_factory=time.time)


class Conversations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._placed_ms: dict[int, defaultdict[str, int]] = {}
        """What this router has placed, and so already knows of, in each of the last two periods."""

    async def find(self, names: Sequence[str]) -> tuple[str, Conversation] | None:
        """The first of these names that is known, and its conversation."""
        found = await self._connection.read(_FIND, " ".join(names))
        if not found:
            return None
        name, flat = found
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        saved, seen = msgspec.json.decode(fields.pop("saved", "{}")), _decode_seen(fields.pop("seen", "null"))
        return name, replace(msgspec.convert(saved | fields, Conversation, strict=False), seen=seen)

    async def begin(self, turn: TurnStart) -> str:
        """Choose a worker and count the turn in one step, so that a burst spreads evenly even across routers."""
        period = int(turn.now / SHARE_S)
        if self._placed_ms.keys() != {period - 1, period}:
            self._placed_ms = {one: self._placed_ms.get(one, defaultdict(int)) for one in (period - 1, period)}
        older, newer = self._placed_ms[period - 1], self._placed_ms[period]
        known_ms = [older[option.worker] + newer[option.worker] for option in turn.options]
        worker = await self._connection.run(_BEGIN, msgspec.json.encode((turn, period, known_ms)))
        chosen = next(option for option in turn.options if option.worker == worker)
        newer[chosen.worker] += chosen.work_ms
        return chosen.worker

    async def save(
        self,
        team: str,
        conversation: Conversation,
        names: Sequence[str],
        ttl_s: int,
        dropped: Sequence[str] = (),
        *,
        if_running: str = "",
    ) -> None:
        """The `dropped` names no longer lead to it. With `if_running`, only while that request is its newest."""
        saved, seen = map(msgspec.json.encode, (replace(conversation, seen=None), conversation.seen))
        record = (team, conversation.id, conversation.worker, conversation.tip, saved, seen)
        await self._connection.run(_SAVE, *record, ttl_s, " ".join(names), " ".join(dropped), if_running)

    async def remove_from_live(self, conversation_id: str, worker: str) -> None:
        """Stops counting the conversation as live on this worker."""
        pipeline = self._connection.redis.pipeline(transaction=False)
        for prefix in (_LIVE, _ONE_OFFS):
            pipeline.zrem(prefix + worker, conversation_id)
        async with self._connection.attempt():
            await pipeline.execute()

    async def awaits_next_turn(self, conversation: Conversation) -> bool:
        return bool(await self._connection.run(_TIP, keys=[CONVERSATION + conversation.id]) == conversation.tip)

    async def note_move(self, moved: Conversation) -> bool:
        """Records that the conversation has moved to another worker. False if the next turn has begun."""
        fields = ("worker", moved.worker, "boot", moved.boot, "helpers", moved.helpers, "asked", moved.asked)
        return await self._note(moved, *fields, "written_tokens", moved.written_tokens)

    async def note_ahead(self, conversation: Conversation, tokens: int) -> bool:
        """Record how far a prefill-ahead job is. False if the next turn has begun."""
        return await self._note(conversation, "ahead", tokens)

    async def end_ahead(self, conversation: Conversation, seen: Fingerprint | None, tokens: int, computed: int) -> None:
        """Records the end of a prefill-ahead job. With no tokens it failed, and the worker holds what it did before."""
        fields = ("seen", msgspec.json.encode(seen), "tokens", tokens, "held_tokens", tokens, "ahead_tokens", computed)
        await self._note(conversation, *((*fields, "written_tokens", conversation.written_tokens) if tokens else ()))

    async def _note(self, conversation: Conversation, *fields: str | bytes | int) -> bool:
        keys = [CONVERSATION + conversation.id]
        return bool(await self._connection.run(_NOTE_AHEAD, conversation.tip, *fields, keys=keys))
