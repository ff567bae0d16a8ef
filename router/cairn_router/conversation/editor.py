"""From a turn to the request that its engine gets: tools in their first order, replies restored, the policy applied."""

import sys
from collections import OrderedDict
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from cairn_prompt import Json
from cairn_prompt.bounded_json import memory_bytes
from cairn_prompt.chain import Chain
from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.history import History, over_budget
from cairn_prompt.reasoning import split_reasoning
from cairn_prompt.restoration import restored, restored_inline, thought_digest
from cairn_prompt.scope import CacheScope
from cairn_prompt.stable_prefix import followed
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.turn import Choice, Turn
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.validation import ReserveBytes
from cairn_store.connection import StoreUnavailable
from cairn_store.replies import Replies, ReplyQuery

_MAX_COUNTS = 50_000
# For an engine that cannot count. Code is denser than prose, and a cap should err toward fewer tokens.
_BYTES_PER_TOKEN = 3


class Prepared(msgspec.Struct, frozen=True):
    request: Json
    history: History | None = None
    """After restoration, and before the policy. None for a raw prompt."""
    seen: Fingerprint | None = None
    capped: frozenset[int] = frozenset()
    restored: tuple[int, ...] = ()
    """The messages that got something back."""
    lost: tuple[int, ...] = ()
    """The replies that lack reasoning which the model would see, and that Redis did not have."""
    added_bytes: int = 0
    """The memory that `history`, `request` and `seen` take beside the turn's body."""


class HistoryEditor:
    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._counts: OrderedDict[tuple[CacheScope, str], int] = OrderedDict()

    async def prepare(
        self, turn: Turn, match: Match, worker: Worker, reserve: ReserveBytes = lambda size: None
    ) -> Prepared:
        body: Json = turn.body | {"model": worker.entry.model or turn.deployment.model}
        if not turn.chat:
            return Prepared(body)
        if body.get("tools") and match.relation is not Relation.NEW and match.previous and match.previous.seen:
            body["tools"] = match.previous.seen.in_first_order(body["tools"])
        history = History(worker.policy(turn.deployment), body)
        sent, messages = body["messages"], list(body["messages"])
        try:
            unknown = await self._restore(turn, history, messages)
        except StoreUnavailable:
            unknown = history.replies
        lost = tuple(
            one for one in unknown if history.shows(one) and history.is_sure(one) and _lacks_reasoning(turn, one)
        )
        mended = tuple(index for index in history.replies if _was_mended(sent[index], messages[index]))
        history.set_restored(messages)
        reserve(restored_bytes := _bytes_beside(sent, messages))
        prepared = await self._apply(history, turn.scope, turn.chain, worker)
        seen_bytes = prepared.seen.memory_bytes if prepared.seen else 0
        reserve(rewritten_bytes := _bytes_beside(messages, prepared.request["messages"]) + seen_bytes)
        return replace(prepared, restored=mended, lost=lost, added_bytes=restored_bytes + rewritten_bytes)

    async def following(
        self, turn: Turn, prepared: Prepared, reply: Json, worker: Worker, *, after_loop: bool = False
    ) -> Prepared:
        """The history with this reply, as the next turn will have it, or the user's turn after this tool loop."""
        assert prepared.history is not None
        messages = _as_echoed(turn, prepared.history, reply)
        continued = followed(messages, "", after_loop=after_loop)
        history = History(worker.policy(turn.deployment), prepared.history.body | {"messages": continued})
        ahead = await self._apply(history, turn.scope, turn.chain.after(reply), worker)
        shaped = ahead.request["messages"][: len(messages) - len(continued)]
        return replace(ahead, request=ahead.request | {"messages": shaped})

    async def remember(self, turn: Turn, answers: list[Choice]) -> None:
        """A cold reply is not kept, but it must not get the reasoning of another with the same visible text."""
        if turn.deployment.rules.restore:
            with suppress(StoreUnavailable):
                for answer in answers:
                    await self._replies.save(
                        turn.team.name, answer.chain, answer.stored, turn.deployment.ttl_s, restorable=not turn.cold
                    )

    async def _restore(self, turn: Turn, history: History, messages: list[Json]) -> list[int]:
        """Mends `messages` in place. Returns the replies that Redis does not have."""
        if not (turn.deployment.rules.restore and history.replies):
            return []
        wanted = [ReplyQuery(index - turn.chain.start, history.shows(index)) for index in history.replies]
        found = await self._replies.find(turn.team.name, turn.chain, wanted, turn.deployment.ttl_s)
        for index, stored in zip(history.replies, found, strict=True):
            if stored and history.inline_only:
                messages[index] = restored_inline(messages[index], stored, in_loop=not history.is_earlier(index))
            elif stored:
                messages[index] = restored(messages[index], stored)
        return [index for index, stored in zip(history.replies, found, strict=True) if stored is None]

    async def _apply(self, history: History, scope: CacheScope, chain: Chain, worker: Worker) -> Prepared:
        """Applies the reasoning policy."""
        reasoning = history.reasoning()
        capped: set[int] = set()
        if (budget := history.policy.rules.max_history_tokens) is not None:
            earlier = {index: text for index, text in reasoning.items() if history.is_earlier(index)}
            capped = over_budget(
                {index: await self._count(text, scope, worker) for index, text in earlier.items()}, budget
            )
        shown = {index: text for index, text in reasoning.items() if index not in capped and history.is_sure(index)}
        return Prepared(history.request(capped), history, Fingerprint.of(history, chain, shown), frozenset(capped))

    async def _count(self, reasoning: str, scope: CacheScope, worker: Worker) -> int:
        """Prefill ahead counts each text first, so a client seldom waits for this."""
        if worker.engine.renderer is None:
            return len(reasoning.encode()) // _BYTES_PER_TOKEN + 1
        key = (scope._replace(revision=worker.entry.revision or worker.name), thought_digest(reasoning))
        count = self._counts.pop(key, None) or await worker.engine.renderer.count_tokens(reasoning.strip())
        self._counts[key] = count
        if len(self._counts) > _MAX_COUNTS:
            self._counts.popitem(last=False)
        return count


def _bytes_beside(before: list[Json], after: list[Json]) -> int:
    """The memory of the fields that are new in these messages. Text that is joined can take four times as much."""
    same = set(map(id, before))
    if not (changed := [message for message in after if id(message) not in same]):
        return 0
    known = {id(value) for message in before for value in message.values()}
    new = [value for message in changed for value in message.values() if id(value) not in known]
    return memory_bytes(new) + sum(map(sys.getsizeof, changed))


def _lacks_reasoning(turn: Turn, index: int) -> bool:
    """A greeting before the first user message is the client's own, and never had any."""
    return index > turn.chain.start and not split_reasoning(turn.body["messages"][index])[0]


def _was_mended(sent: Json, mended: Json) -> bool:
    if sent is mended:
        return False
    gained_reasoning = not split_reasoning(sent)[0] and bool(split_reasoning(mended)[0])
    return gained_reasoning or sent.get("tool_calls") != mended.get("tool_calls")


def _as_echoed(turn: Turn, history: History, reply: Json) -> list[Json]:
    """Unless it is restored, a client that has sent no reasoning back so far will send none next time."""
    messages = [*history.body["messages"], reply]
    restores = turn.deployment.rules.restore and (reply.get("tool_calls") or not history.inline_only)
    earlier = [message for message in turn.body["messages"] if message["role"] == "assistant"]
    if restores or not earlier or any(split_reasoning(one)[0] for one in earlier):
        return messages
    return [split_reasoning(one)[1] if one["role"] == "assistant" else one for one in messages]
