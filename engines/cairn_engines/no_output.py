"""A request for no output, which fills the cache and counts the prompt.

vLLM refuses it, as SGLang does for a raw prompt, and llama.cpp generates one token all the same. So every engine is
asked for one token, and the client does not get it.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import TypeVar

from msgspec.structs import replace

from cairn_engines.adapter import EngineReply, EngineRequest, streamed
from cairn_engines.wire import LIMIT_FIELDS
from cairn_prompt import Json

Adapter = TypeVar("Adapter")
Decode = Callable[[Adapter, EngineRequest], AbstractAsyncContextManager[EngineReply]]

_ABOUT_OUTPUT = (*LIMIT_FIELDS, "n_predict", "min_tokens", "logprobs", "top_logprobs", "n_probs")


def allowing_no_output(decode: Decode[Adapter]) -> Decode[Adapter]:
    @asynccontextmanager
    async def silenced(adapter: Adapter, request: EngineRequest) -> AsyncIterator[EngineReply]:
        body = {name: value for name, value in request.body.items() if name not in _ABOUT_OUTPUT}
        async with decode(adapter, replace(request, body=streamed(body | {"max_tokens": 1}))) as answer:
            yield replace(answer, amend=partial(without_output, answer.amend))

    @wraps(decode)
    def chosen(adapter: Adapter, request: EngineRequest) -> AbstractAsyncContextManager[EngineReply]:
        return (silenced if _wants_no_output(request.body) else decode)(adapter, request)

    return chosen


def _wants_no_output(body: Json) -> bool:
    """With `echo`, it asks for the prompt's log-probabilities, which is the engine's affair."""
    limit = next((body[name] for name in LIMIT_FIELDS if body.get(name) is not None), None)
    return limit == 0 and not body.get("echo")


def without_output(amend: Callable[[Json], None] | None, chunk: Json) -> None:
    if amend:
        amend(chunk)
    for choice in chunk.get("choices") or ():
        choice |= {"delta": {"role": "assistant", "content": ""}} if "delta" in choice else {"text": ""}
        choice.pop("token_ids", None)
        if choice.get("finish_reason") in ("stop", "tool_calls"):
            choice["finish_reason"] = "length"
    if usage := chunk.get("usage"):
        usage |= {"completion_tokens": 0, "total_tokens": usage.get("prompt_tokens", 0)}
        usage.pop("completion_tokens_details", None)
        usage.pop("reasoning_tokens", None)
    chunk.pop("timings", None)
