"""The usage of a request for several replies. llama.cpp makes a task of each, and a task counts only itself."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps

import msgspec
from msgspec.structs import replace

from cairn_engines.adapter import EngineReply, EngineRequest
from cairn_engines.llamacpp.continuation import Adapter
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.no_output import Decode
from cairn_engines.wire import TokenCounts
from cairn_prompt import Json


def counting_all_replies(decode: Decode[Adapter]) -> Decode[Adapter]:
    @asynccontextmanager
    async def summed(adapter: Adapter, request: EngineRequest) -> AsyncIterator[EngineReply]:
        prompts = _several_prompts(request.body)
        prompt_tokens = sum([await _count(adapter.renderer, prompt) for prompt in prompts]) or None
        async with decode(adapter, request) as answer:
            yield replace(
                answer, amend=_Total(prompt_tokens).amend, prompt_tokens=prompt_tokens or answer.prompt_tokens
            )

    @wraps(decode)
    def chosen(adapter: Adapter, request: EngineRequest) -> AbstractAsyncContextManager[EngineReply]:
        is_several = (request.body.get("n") or 1) > 1 or _several_prompts(request.body)
        return (summed if is_several else decode)(adapter, request)

    return chosen


class _Total:
    def __init__(self, prompt_tokens: int | None) -> None:
        self._prompt_tokens, self._output_tokens = prompt_tokens, 0

    def amend(self, chunk: Json) -> None:
        """In a stream, each task ends with its usage. A whole reply has the first's, and log-probabilities for all."""
        if not chunk.get("usage"):
            return
        own = msgspec.convert(chunk["usage"], TokenCounts)
        self._prompt_tokens = self._prompt_tokens or own.prompt_tokens or 0
        self._output_tokens += max(own.completion_tokens or 0, sum(map(_entries, chunk.get("choices") or ())))
        chunk["usage"] |= {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }
        chunk.pop("timings", None)


def _entries(choice: Json) -> int:
    """One for each token. In a string, the closing quote of these names would be escaped."""
    text = msgspec.json.encode(choice.get("logprobs"))
    return text.count(b'"top_logprobs":') + text.count(b'"top_probs":')


def _several_prompts(body: Json) -> list[str | list[int]]:
    """A list that has a token id among its items is one prompt."""
    given = body.get("prompt")
    return (
        given if isinstance(given, list) and len(given) > 1 and not any(isinstance(one, int) for one in given) else []
    )


async def _count(server: LlamaCpp, prompt: str | list[int]) -> int:
    return len(await server.tokenize(prompt) if isinstance(prompt, str) else prompt)
