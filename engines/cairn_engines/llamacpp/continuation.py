"""Going on with another worker's reply. The server parses a message that it continues together with what it adds."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import Protocol, TypeVar

from msgspec.structs import replace

from cairn_engines.adapter import Begun, CannotContinue, EngineReply, EngineRequest
from cairn_engines.continuation import after_output, written_text
from cairn_engines.llamacpp.server import LlamaCpp
from cairn_engines.no_output import Decode
from cairn_prompt import Json
from cairn_prompt.unfinished import Writer

_MARK = "cairn-continued"


class _Adapter(Protocol):
    renderer: LlamaCpp


Adapter = TypeVar("Adapter", bound=_Adapter)


def continuing(decode: Decode[Adapter]) -> Decode[Adapter]:
    @asynccontextmanager
    async def continued(adapter: Adapter, request: EngineRequest, begun: Begun) -> AsyncIterator[EngineReply]:
        body, amend = after_output(*await _with_start(adapter.renderer, request.body, begun))
        async with decode(adapter, replace(request, body=body)) as answer:
            yield replace(answer, amend=amend)

    @wraps(decode)
    def chosen(adapter: Adapter, request: EngineRequest) -> AbstractAsyncContextManager[EngineReply]:
        return continued(adapter, request, request.begun) if request.begun else decode(adapter, request)

    return chosen


async def _with_start(server: LlamaCpp, chat: Json, begun: Begun) -> tuple[Json, int]:
    """The chat whose prompt ends with the reply's text, and the tokens that this adds."""
    prompt = await server.apply_template(chat)
    writer = Writer(server.apply_template, partial(server.tokenize, starts_prompt=False), server.spell)
    text = prompt + await written_text(begun, chat, prompt, writer)
    # The server puts a field's text into the prompt as it is, so one field can carry all of the reply.
    for field in ("reasoning_content", "content"):
        before, mark, after = (await server.apply_template(_continuing(chat, field, _MARK))).rpartition(_MARK)
        if mark and not after and text.startswith(before):
            tokens = await server.count_tokens(text) - await server.count_tokens(prompt)
            return _continuing(chat, field, text[len(before) :]), tokens
    raise CannotContinue("llama.cpp cannot continue a message of this chat template")


def _continuing(chat: Json, field: str, text: str) -> Json:
    messages = [*chat["messages"], {"role": "assistant", "content": ""} | {field: text}]
    return chat | {"messages": messages, "continue_final_message": field, "add_generation_prompt": False, "echo": True}
