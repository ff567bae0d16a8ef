"""An OpenAI endpoint, as a benchmark sees it."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click
import msgspec

from cairn_engines import sse
from cairn_engines.adapter import streamed
from cairn_engines.client import Client, ServerError
from cairn_engines.wire import CHAT_PATH
from cairn_prompt import Json
from cairn_router.protocol.reply import Reply

_PREFILL_COUNTER = re.compile(
    rb'^(?:llamacpp:prompt_tokens_total|vllm:prompt_tokens_by_source_total\{.*source="local_compute"\}'
    rb'|sglang:realtime_tokens_total\{.*mode="prefill_compute".*\}) (\S+)',
    re.MULTILINE,
)


class BenchError(click.ClickException):
    """A benchmark cannot go on. The command prints the message, and exits."""


@dataclass(frozen=True)
class Completion:
    message: Json
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    first_token_s: float
    worker: str | None
    prefill_worker: str | None


@dataclass(frozen=True)
class Endpoint:
    client: Client
    model: str

    async def chat(self, body: Json, headers: Mapping[str, str] | None = None) -> Completion:
        reply, first_token_s = Reply(chat=True), None
        sent_at = time.perf_counter()
        # A connection for each request, because llama.cpp drops one after a stream without saying so.
        headers = {"Connection": "close", **(headers or {})}
        async with await self.client.open(CHAT_PATH, streamed({"model": self.model, **body}), headers) as response:
            async for payload in sse.Events(response):
                if payload != sse.DONE:
                    chunk = msgspec.json.decode(payload, type=Json)
                    if chunk.get("error"):
                        raise ServerError.parse(503, payload)
                    if first_token_s is None and _has_output(chunk):
                        first_token_s = time.perf_counter() - sent_at
                    reply.add(chunk)
        usage = reply.whole().get("usage")
        if not usage or reply.message is None or first_token_s is None:
            raise BenchError("The endpoint's stream lacked a reply or its usage, so tokens cannot be counted.")
        return Completion(
            reply.message,
            usage["prompt_tokens"],
            usage["completion_tokens"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            first_token_s,
            response.headers.get("x-cairn-worker"),
            response.headers.get("x-cairn-prefill-worker"),
        )


async def prefilled_tokens(engines: Sequence[Client]) -> int:
    """The prompt tokens that these engines have computed, by their own counters."""
    total = 0
    for engine in engines:
        counts = _PREFILL_COUNTER.findall(page := await engine.read("/metrics"))
        # SGLang's appears with its first prompt, and so never on the decode half of a pair.
        if not counts and b"\nsglang:" not in page:
            raise BenchError(f"{engine.url}/metrics has no count of prompt tokens, of llama.cpp, vLLM or SGLang.")
        total += round(sum(map(float, counts)))
    return total


def _has_output(chunk: Json) -> bool:
    """A first chunk may hold only the role."""
    return any(
        choice.get("finish_reason")
        or any(value for name, value in (choice.get("delta") or {}).items() if name != "role")
        for choice in chunk.get("choices") or ()
    )
