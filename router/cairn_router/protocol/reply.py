"""Collecting a reply from the chunks of its stream. Pure."""

from itertools import chain
from typing import Any

import msgspec

from cairn_engines.client import TooLarge
from cairn_engines.wire import MAX_INDEX
from cairn_prompt import Json
from cairn_prompt.bounded_json import memory_bytes
from cairn_router.protocol.validation import MAX_SEQUENCES

# Servers repeat these in later chunks, where all other text is a continuation.
_WHOLE = frozenset({"role", "id", "type", "name", "finish_reason", "stop_reason", "matched_stop"})
_MAX_UNPARSED = 64
_MAX_CHARACTERS = 16_000_000
"""Of a stream's text, some four million tokens. Joined with one emoji, each takes four bytes in every copy."""

_decode_chunks = msgspec.json.Decoder(Json).decode_lines


def index_of(part: Json, default: int = 0) -> int:
    """Of a choice or a tool call. SGLang gives -1 to a piece of a call that the model did not open."""
    if (index := part.get("index")) is None:
        return default
    if not (isinstance(index, int) and -1 <= index <= MAX_INDEX):
        raise msgspec.ValidationError(f"an `index` is not a number from -1 to {MAX_INDEX:,}")
    return index


class Reply:
    def __init__(self, *, chat: bool) -> None:
        self._chat = chat
        self._envelope: Json = {}
        self._choices: dict[int, Json] = {}
        self._unparsed: list[bytes] = []
        self._characters = self.chunks = 0

    def add(self, chunk: Json) -> None:
        self.parse_pending()
        self.chunks += 1
        self._merge(chunk)

    def add_whole(self, reply: Json) -> None:
        """A reply that was not streamed has nothing to merge."""
        self._envelope, self._choices, self.chunks = reply, dict(enumerate(reply.get("choices") or ())), 1

    def add_later(self, payload: bytes) -> None:
        """Chunks are parsed several times as fast in a batch as one by one, each on a cold processor."""
        self.chunks += 1
        self._unparsed.append(payload)
        if len(self._unparsed) >= _MAX_UNPARSED:
            self.parse_pending()

    def parse_pending(self) -> None:
        if self._unparsed:
            lines, self._unparsed = b"\n".join(self._unparsed), []
            for chunk in _decode_chunks(lines):
                self._merge(chunk)

    def memory_bytes(self) -> int:
        self.parse_pending()
        return memory_bytes([self._envelope, self._choices])

    def _merge(self, chunk: Json) -> None:
        for name, value in chunk.items():
            if value is not None:
                self._envelope[name] = value
        for choice in chunk.get("choices") or ():
            if (index := index_of(choice)) not in self._choices and len(self._choices) >= MAX_SEQUENCES:
                raise msgspec.ValidationError("it has more choices than any request may ask for")
            self._characters += _merge(self._choices.setdefault(index, {}), choice)
        if self._characters > _MAX_CHARACTERS:
            raise TooLarge("Its reply", _MAX_CHARACTERS, "characters")

    @property
    def choices(self) -> int:
        return len(self._choices)

    @property
    def finished(self) -> bool:
        return bool(self._choices) and all(choice.get("finish_reason") for choice in self._choices.values())

    @property
    def aborted(self) -> bool:
        """vLLM ends such a reply cleanly, and clients would take it for a whole one."""
        return any(choice.get("finish_reason") in ("abort", "error") for choice in self._choices.values())

    @property
    def usage(self) -> Json:
        return self._envelope.get("usage") or {}

    @property
    def cached_tokens(self) -> int | None:
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")

    @property
    def computed_tokens(self) -> int:
        """The prompt tokens that were not cached, or 0 if the server does not say."""
        cached = self.cached_tokens
        return 0 if cached is None else max(0, (self.usage.get("prompt_tokens") or 0) - cached)

    @property
    def messages(self) -> list[Json]:
        """The message of each choice, once the reply has ended."""
        parts = (_parts(choice) for _, choice in sorted(self._choices.items()))
        return [_message(_joined(one)) for one in parts if self._chat and one is not None]

    @property
    def texts(self) -> list[object]:
        """Each choice of a raw completion."""
        return [_joined(choice.get("text")) for choice in self._choices.values() if not self._chat]

    @property
    def message(self) -> Json | None:
        """What a chat client will send back as history, if it got just one choice."""
        messages = self.messages
        return messages[0] if len(messages) == 1 else None

    def whole(self) -> Json:
        """The reply as the server would have given it without streaming."""
        choices = [_whole_choice(_joined(choice)) for _, choice in sorted(self._choices.items())]
        return self._envelope | {"object": "chat.completion" if self._chat else "text_completion", "choices": choices}


class _Pieces(list[Any]):
    """The pieces of a text or a list. Joining them as they come would take quadratic time."""

    def add(self, piece: object) -> None:
        if type(piece) is type(self[0]):
            self.append(piece)
        elif piece:
            raise msgspec.ValidationError("a field changes its type in the middle of the stream")


class _Calls(dict[int, Json]):
    """A stream's tool calls, by their index."""


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value) if isinstance(value[0], str) else list(chain.from_iterable(value))
    if isinstance(value, _Calls):
        return list(map(_joined, value.values()))
    return {name: _joined(inner) for name, inner in value.items()} if isinstance(value, dict) else value


def _merge(into: Json, piece: Json) -> int:
    """Returns how many characters of text the piece has."""
    characters = 0
    for name, value in piece.items():
        earlier = into.get(name)
        if isinstance(value, str) and name not in _WHOLE:
            characters += len(value)
        elif isinstance(value, list) and name != "tool_calls":  # Token ids and packed log-probabilities are no text.
            characters += sum(len(msgspec.json.encode(one)) for one in value if isinstance(one, str | list | dict))
        if value is None:
            into.setdefault(name, None)
        elif isinstance(earlier, _Pieces):
            earlier.add(value)
        elif name == "tool_calls":
            calls = into[name] = earlier or _Calls()
            for position, call in enumerate(value):
                characters += _merge(calls.setdefault(index_of(call, position), {}), call)
        elif isinstance(value, dict):
            into[name] = earlier or {}
            characters += _merge(into[name], value)
        elif earlier and name not in _WHOLE and isinstance(value, str | list):
            into[name] = _Pieces([earlier])
            into[name].add(value)
        elif value or not earlier:
            into[name] = value
    return characters


def _parts(choice: Json) -> Json | None:
    """An empty delta is still a message."""
    return choice.get("delta") or choice.get("message", choice.get("delta"))


def _whole_choice(choice: Json) -> Json:
    parts = _parts(choice)
    return choice if parts is None else _without(choice, "delta") | {"message": _message(parts)}


def _message(parts: Json) -> Json:
    message: Json = parts | {"role": "assistant", "content": parts.get("content") or ""}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_without(call, "index") for call in calls]
    return message


def _without(mapping: Json, unwanted: str) -> Json:
    return {name: value for name, value in mapping.items() if name != unwanted}
