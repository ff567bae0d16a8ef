"""Going on with another worker's reply, from its sampled tokens.

A chat's parser sees only the tokens that its own request generates. So what it makes of them is dropped, and all of the
reply's tokens go through the derender route, which parses as a stream does.
"""

import time
from collections.abc import AsyncIterator
from dataclasses import replace

import msgspec

from cairn_engines.adapter import Begun, CannotContinue
from cairn_engines.client import Client
from cairn_engines.continuation import Amend, after_output
from cairn_engines.tokens import Tokens
from cairn_engines.vllm.prompt import Prompt
from cairn_engines.vllm.stream import Stream
from cairn_engines.wire import CHAT_PATH
from cairn_prompt import Json

_DERENDER_PATH = CHAT_PATH + "/derender"
# The route keeps no state, so each call parses all of the reply again. It gets this share of the time at most.
_MIN_PAUSE_S, _MAX_SHARE = 0.1, 0.2


class _Derendered(msgspec.Struct):
    chunk: Json
    stream_state: msgspec.Raw


class Continuation:
    amend: Amend

    def __init__(self, server: Client, prompt: Prompt, begun: Begun) -> None:
        if begun.sampled is None or not prompt.exact:
            raise CannotContinue("vLLM has not given its tokens")
        if prompt.body.get("stop"):
            raise CannotContinue("vLLM cannot look for `stop` across two workers")
        self._server, self._asked, self.start = server, prompt, begun.sampled
        self._state: msgspec.Raw | None = None
        body, self.amend = after_output(prompt.body, len(self.start))
        self.prompt = replace(prompt, body=body, tokens=Tokens.of([*prompt.tokens.ids, *self.start]))

    async def events(self, stream: Stream) -> AsyncIterator[bytes]:
        """The reply from its start."""
        unparsed, due_at = list(self.start), 0.0
        async for chunk, tokens in stream.chunks():
            if not chunk.get("choices"):
                yield msgspec.json.encode(chunk)
                continue
            unparsed += tokens
            choice, started_at = chunk["choices"][0], time.monotonic()
            if choice.get("finish_reason") or (unparsed and started_at >= due_at):
                yield await self._parse(unparsed, choice)
                unparsed, due_at = [], started_at + max(_MIN_PAUSE_S, (time.monotonic() - started_at) / _MAX_SHARE)

    async def _parse(self, tokens: list[int], choice: Json) -> bytes:
        reason = "stop" if choice.get("finish_reason") == "tool_calls" else choice.get("finish_reason")
        generated = {"index": 0, "token_ids": tokens, "finish_reason": reason, "stop_reason": choice.get("stop_reason")}
        request = {
            "stream": True,
            "model": self._asked.body["model"],
            "chat_request": self._asked.body,
            "prompt_token_ids": self._asked.tokens.json,
            "generate_chunk": {"choices": [generated]},
            "stream_state": self._state,
        }
        answer = msgspec.json.decode(await self._server.read(_DERENDER_PATH, request), type=_Derendered)
        self._state = answer.stream_state
        for parsed in answer.chunk.get("choices") or ():
            parsed["delta"] = _without_nulls(parsed.get("delta"))
        return msgspec.json.encode(answer.chunk)


def _without_nulls(value: object) -> object:
    """Unlike a stream, the route spells them out, and the official SDK would take one for a call's new type."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
