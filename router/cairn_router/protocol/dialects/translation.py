"""Cutting a chat reply into blocks, one open at a time, which is the form that the other dialects share."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, get_args

import msgspec

from cairn_engines import sse
from cairn_prompt import Json
from cairn_prompt.arguments import NO_ARGUMENTS
from cairn_router.protocol.dialects import invalid_calls
from cairn_router.protocol.dialects.dialect import Dialect
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.protocol.reply import index_of

Kind = Literal["reasoning", "text", "call"]
KINDS = get_args(Kind)
# About two million tokens. On its way into a dialect's last events, the text is copied a dozen times.
_MAX_CHARACTERS = 8_000_000
# A block takes far more memory than its text.
_MAX_BLOCKS = 10_000


@dataclass(eq=False)
class Block:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Translation(Dialect, ABC):
    """Engines may interleave calls. So only the first can stream, and whatever follows it waits till the end."""

    def __init__(self) -> None:
        self._choice: Json = {}
        self._usage: Json = {}
        self._open: Block | None = None
        self._calls: dict[int, Block] = {}
        self._waiting: dict[Kind, Block] = {"reasoning": Block("reasoning"), "text": Block("text")}
        self._hidden: Collection[Kind] = ()
        self._begun = False
        self._characters = self._prose_blocks = 0
        self._events: list[Json] = []

    def expect_prompt(self, prompt_tokens: int, cached_tokens: int) -> None:
        details = {"cached_tokens": min(cached_tokens, prompt_tokens)}
        self._usage = {"prompt_tokens": prompt_tokens, "prompt_tokens_details": details}

    def whole(self, reply: Json) -> Json:
        self._take(reply)
        return self._finish()

    def events(self, payloads: list[bytes]) -> bytes:
        for payload in payloads:
            self._take(msgspec.json.decode(payload))
        return self._flush()

    def last_events(self, payloads: list[bytes]) -> bytes:
        events = self.events(payloads)
        self._finish()
        return events + self._flush()

    def keep_alive(self) -> bytes:
        self._on_waiting()
        return self._flush()

    def error_events(self, error: ApiError) -> bytes:
        self._on_error(error)
        return self._flush()

    @abstractmethod
    def _can_carry(self, call: Block) -> bool:
        """Whether the dialect has a form for the arguments of this finished call."""

    @abstractmethod
    def _streams(self, call: Block) -> bool:
        """Whether the dialect can carry any arguments, so that the call need not be held until they are whole."""

    @abstractmethod
    def _on_begin(self) -> None: ...

    @abstractmethod
    def _on_waiting(self) -> None: ...

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_piece(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block, *, cut: bool) -> None: ...

    @abstractmethod
    def _on_end(self) -> Json:
        """Returns the whole reply."""

    @abstractmethod
    def _on_error(self, error: ApiError) -> None: ...

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._events.append({"type": kind, **fields})

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._on_begin()

    @property
    def _tokens(self) -> tuple[int, int, int]:
        """The tokens of the prompt, of its cached part, and of the reply."""
        cached = (self._usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        output = 0 if self._hidden == KINDS else self._usage.get("completion_tokens")
        return self._usage.get("prompt_tokens") or 0, cached or 0, output or 0

    def _take(self, chunk: Json) -> None:
        self._begin()
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk.get("choices") or ():
            if choice.get("finish_reason"):
                self._choice = choice
            delta = choice.get("delta") or choice.get("message") or {}
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                self._take_prose("reasoning", reasoning)
            if text := delta.get("content"):
                self._take_prose("text", text)
            for position, call in enumerate(delta.get("tool_calls") or ()):
                self._take_call(index_of(call, position), call)

    def _take_prose(self, kind: Kind, piece: str) -> None:
        if kind in self._hidden:
            return
        block = self._open if self._open and self._open.kind == kind else self._waiting[kind]
        self._add(block, piece)
        # White space alone makes no block: clients drop an empty one, or refuse to send it back.
        if block is not self._open and not self._calls and piece.strip():
            self._waiting[kind] = Block(kind)
            self._prose_blocks += 1
            self._move_to(block)

    def _take_call(self, index: int, call: Json) -> None:
        if "call" in self._hidden:
            return
        block, function = self._calls.setdefault(index, Block("call")), call.get("function") or {}
        call_id, name = call.get("id") or "", function.get("name") or ""
        self._count(f"{call_id}{name}")
        block.call_id, block.name = block.call_id or call_id, block.name or name
        if arguments := function.get("arguments"):
            self._add(block, arguments)
        is_first = block is next(iter(self._calls.values()))
        if is_first and block is not self._open and block.name and self._streams(block):
            self._move_to(block)

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > _MAX_CHARACTERS:
            raise ApiError(502, f"The worker's reply is over the limit of {_MAX_CHARACTERS:,} characters.")
        if self._prose_blocks + len(self._calls) > _MAX_BLOCKS:
            raise ApiError(502, f"The worker's reply is over the limit of {_MAX_BLOCKS:,} blocks.")

    def _add(self, block: Block, piece: str) -> None:
        self._count(piece)
        block.pieces.append(piece)
        if block is self._open:
            self._on_piece(block, piece)

    def _move_to(self, block: Block) -> None:
        if self._open:
            self._on_close(self._open, cut=False)
        self._open = block
        if block.kind == "call" and not block.call_id:
            block.call_id = "call_" + uuid.uuid4().hex[:24]
        self._on_open(block)
        if block.pieces:
            self._on_piece(block, block.text)

    def _finish(self) -> Json:
        reason = self._choice.get("finish_reason")
        if reason is None:
            raise unavailable("The worker stopped in the middle of the reply.")
        for position, call in enumerate(self._calls.values(), 1):
            self._complete(call, cut=reason == "length" and position == len(self._calls))
        prose = [block for block in self._waiting.values() if block.text.strip()]
        for block in prose + [call for call in self._calls.values() if call is not self._open]:
            self._move_to(block)
        if self._open:
            self._on_close(self._open, cut=reason == "length")
        return self._on_end()

    def _complete(self, call: Block, *, cut: bool) -> None:
        if not cut and not call.text.strip():
            self._add(call, NO_ARGUMENTS)
        if not self._can_carry(call):
            arguments = msgspec.json.encode(invalid_calls.wrapped(call.name, call.text)).decode()
            call.name, call.pieces = invalid_calls.NAME, [arguments]

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(
            b"event: %b\n%b" % (one["type"].encode(), sse.event(msgspec.json.encode(one))) for one in events
        )
