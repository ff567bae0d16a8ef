"""Several choices through a pair, which takes only one: a request for each, and one stream made of their replies."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from itertools import accumulate, takewhile

import msgspec

from cairn_engines import sse
from cairn_engines.client import MAX_BODY_BYTES, ServerError
from cairn_engines.sglang.prompt import Call
from cairn_engines.wire import TokenCounts
from cairn_prompt import Json

_CONNECTION_BYTES = 32 * 2**10


def each_choice(calls: Sequence[Call], reserve: Callable[[int], None]) -> list[Call]:
    """Each is encoded and sent by itself, so together they may be no larger than one answer."""
    choices = calls[0].body.get("n") or 1
    if choices * len(calls) > 1:
        sizes = accumulate(choices * len(msgspec.json.encode(call.body)) for call in calls)
        totals = list(takewhile(lambda total: total <= MAX_BODY_BYTES, sizes))
        if len(totals) < len(calls):
            cause = (
                f"This model takes a request for each choice, and together they exceed {MAX_BODY_BYTES // 2**20} MiB."
            )
            raise ServerError(400, f"{cause} Lower `n`, or send fewer prompts.")
        reserve(2 * (totals[-1] + choices * len(calls) * _CONNECTION_BYTES))  # Both halves get each.
    return [one for call in calls for one in _choices_of(call)]


def _choices_of(call: Call) -> list[Call]:
    """With one seed for all, they would all be the same."""
    seed = call.body.get("seed")
    seeds = (seed + number if isinstance(seed, int) else seed for number in range(call.body.get("n") or 1))
    return [call._replace(body=call.body | {"n": 1, "seed": its_seed}) for its_seed in seeds]


async def merged(streams: Sequence[AsyncIterable[bytes]], choices_per_prompt: int) -> AsyncIterator[bytes]:
    """Takes a chunk from each in turn, as one server generates them all at the same pace."""
    turns = deque(enumerate(map(aiter, streams)))
    usages: dict[int, TokenCounts] = {}
    envelope: Json = {}
    while turns:
        index, stream = turns.popleft()
        if (payload := await anext(stream, None)) is None:
            continue
        turns.append((index, stream))
        if payload == sse.DONE:
            continue
        chunk = msgspec.json.decode(payload, type=Json)
        envelope = envelope or {name: chunk[name] for name in ("id", "object", "created", "model") if name in chunk}
        if usage := chunk.pop("usage", None):
            usages[index] = msgspec.convert(usage, TokenCounts)
        for choice in chunk.get("choices") or ():
            choice["index"] = index
        if any(map(chunk.get, ("choices", "error", "sglext"))):
            yield msgspec.json.encode(chunk | envelope)
    yield msgspec.json.encode(envelope | {"choices": [], "usage": _total(usages, choices_per_prompt)})


def _total(usages: dict[int, TokenCounts], choices_per_prompt: int) -> Json:
    """A prompt counts once, as its first choice found it."""
    firsts = [usage for index, usage in usages.items() if index % choices_per_prompt == 0]
    prompt = sum(usage.prompt_tokens or 0 for usage in firsts)
    cached = sum(usage.cached_tokens for usage in firsts)
    output = sum(usage.completion_tokens or 0 for usage in usages.values())
    reasoning = sum(usage.reasoning_tokens or 0 for usage in usages.values())
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
