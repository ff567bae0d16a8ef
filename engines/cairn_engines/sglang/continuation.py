"""Going on with another worker's reply, from its text.

A chat's parsers start afresh. They can be started inside the reasoning or after it, but not inside a tool call. So the
rest of the calls is generated as plain text, and all of them are parsed at the end.
"""

import io
import uuid
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from cairn_engines import sse
from cairn_engines.adapter import Begun, CannotContinue
from cairn_engines.client import ServerError
from cairn_engines.continuation import MAX_CHARACTERS, Amend, after_output, written_text
from cairn_engines.sglang.server import SglangServer
from cairn_engines.tokens import Tokens
from cairn_prompt import Json
from cairn_prompt.stable_prefix import common_prefix_length
from cairn_prompt.unfinished import Unfinished, Writer

_UNPARSED = {"separate_reasoning": False, "tool_choice": "none", "skip_special_tokens": False}


class _Call(msgspec.Struct):
    name: str
    parameters: str


class _Parsed(msgspec.Struct):
    calls: list[_Call]


@dataclass(frozen=True)
class Continuation:
    server: SglangServer
    reply: Unfinished
    start: list[int]
    """The reply's tokens so far."""
    calls_text: str
    body: Json
    amend: Amend

    @classmethod
    async def of(cls, server: SglangServer, chat: Json, rendered: Tokens, begun: Begun) -> Self:
        reply, writer = begun.reply, Writer(server.apply_template, server.encode, server.spell)
        prompt = await server.spell(rendered.ids.tolist())
        text, calls_text = await written_text(begun, chat, prompt, writer), ""
        if reply.calls:
            before_calls = msgspec.structs.replace(begun, reply=replace(reply, calls=()))
            prose = await written_text(before_calls, chat, prompt, writer)
            chat, calls_text = chat | _UNPARSED, text[common_prefix_length(text, prose) :]
        elif not text.lstrip().startswith(reply.reasoning.strip() or reply.content.strip()):
            raise CannotContinue("SGLang's parser would miss the marker with which the model began it")
        elif reply.content.strip():
            chat = chat | {"separate_reasoning": False}
        start = list(await server.encode(text))
        return cls(server, reply, start, calls_text, *after_output(chat, len(start)))

    async def events(self, generated: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The reply from its start."""
        reply = self.reply.trimmed
        yield _chunk({"reasoning_content": reply.reasoning, "content": reply.content})
        async for payload in self._with_calls_parsed(generated) if self.reply.calls else generated:
            yield payload

    async def _with_calls_parsed(self, generated: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        text = io.StringIO()
        text.write(self.calls_text)
        async for payload in generated:
            chunk = {} if payload == sse.DONE else msgspec.json.decode(payload, type=Json)
            if not chunk.get("choices"):
                yield payload
                continue
            choice = chunk["choices"][0]
            text.write(msgspec.convert((choice.get("delta") or {}).get("content") or "", str))
            if text.tell() > MAX_CHARACTERS:
                raise CannotContinue("it is too long")
            if reason := choice.get("finish_reason"):
                calls = await self._parse(text.getvalue())
                yield _chunk({"tool_calls": calls}, "tool_calls" if reason == "stop" else reason)

    async def _parse(self, text: str) -> list[Json]:
        parser = self.server.settings.tool_call_parser
        request = {"text": text, "tools": self.body.get("tools") or [], "tool_call_parser": parser}
        try:
            parsed = msgspec.json.decode(await self.server.read("/parse_function_call", request), type=_Parsed)
        except ServerError as error:
            raise CannotContinue("SGLang cannot parse its tool calls") from error
        functions = ({"name": call.name, "arguments": call.parameters} for call in parsed.calls)
        return [
            {"index": index, "id": "call_" + uuid.uuid4().hex[:24], "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]


def _chunk(delta: Json, finish_reason: str | None = None) -> bytes:
    return msgspec.json.encode({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})
