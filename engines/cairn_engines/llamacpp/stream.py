"""A stream from a stock llama.cpp server, asked for with `return_progress`."""

from collections.abc import AsyncIterator

import msgspec

from cairn_engines import sse
from cairn_engines.client import Response
from cairn_prompt import Json

# In a string, the closing quote of these names would be escaped.
_PROGRESS, _USAGE = b'"prompt_progress":', b'"usage":'


class Progress(msgspec.Struct):
    total: int
    cache: int


class _Usage(msgspec.Struct):
    total_tokens: int = 0


class _Chunk(msgspec.Struct):
    prompt_progress: Progress | None = None
    usage: _Usage | None = None


class Stream:
    def __init__(self, response: Response) -> None:
        self._events = sse.Events(response)
        self.tokens = 0
        """Those of the prompt, and in the end those of the reply too."""

    async def begin(self) -> Progress | None:
        """The server reports before it computes anything."""
        first = await self._events.peek(1)
        progress = _decode(first[0]).prompt_progress if first and _PROGRESS in first[0] else None
        self.tokens = progress.total if progress else 0
        return progress

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Without the reports, which would pass for the first token."""
        async for payload in self._events:
            if _USAGE in payload and (usage := _decode(payload).usage):
                self.tokens = max(self.tokens, usage.total_tokens)
            if _PROGRESS not in payload:
                yield payload
            elif echo := _echo_in(payload):
                yield echo


def _echo_in(report: bytes) -> bytes | None:
    """The first report can carry the message that the request continues."""
    chunk = msgspec.json.decode(report, type=Json)
    chunk.pop("prompt_progress", None)
    deltas = (choice.get("delta") or {} for choice in chunk.get("choices") or ())
    return msgspec.json.encode(chunk) if any(delta and "role" not in delta for delta in deltas) else None


def _decode(payload: bytes) -> _Chunk:
    return msgspec.json.decode(payload, type=_Chunk)
