"""Decoding and checking a request's body. Fields that Cairn does not know are left as they are, in their order."""

import codecs
import os
from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal

import msgspec

from cairn_engines.client import ServerError
from cairn_engines.registry import ENGINES
from cairn_engines.tool_choice import check_tool_choice
from cairn_prompt import Json, bounded_json
from cairn_prompt.bounded_json import text_of
from cairn_prompt.reasoning import FIELDS
from cairn_router.protocol.chat_request import normalise_history, refuse_unsupported
from cairn_router.protocol.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
MAX_MESSAGES = 20_000
MAX_CHOICES = 128
MAX_SEQUENCES = 1024
MAX_SALT_CHARACTERS = 1024
MAX_STOP_BYTES = 2**14
MAX_FIELDS = 1000
"""Of a body, and of its `chat_template_kwargs`. Each is copied several times on its way, which no budget counts."""

# All lists hold for every engine. One that does not know `lora` would ignore it, and answer with the base model.
RESERVED = reduce(or_, (engine.reserved for engine in ENGINES.values()))

_MAX_QUOTED = 300
_MEDIA_FIELDS = {"image_url", "video_url", "audio_url", "input_audio", "input_video"}

_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_TokenIds = Annotated[list[_TokenId], msgspec.Meta(min_length=1)]


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Function(msgspec.Struct):
    name: str


class _Call(msgspec.Struct):
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Request(msgspec.Struct, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    best_of: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    cache_salt: Annotated[str, msgspec.Meta(max_length=MAX_SALT_CHARACTERS)] | None = None
    stop_token_ids: list[_TokenId] | None = None


class _Chat(_Request):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Completion(_Request):
    prompt: str | Annotated[list[str | _TokenId | _TokenIds], msgspec.Meta(min_length=1)]


def check_body(body: Json, *, chat: bool) -> Json:
    if chat:
        check_length(body, "messages")
    try:
        msgspec.convert(body, _Chat if chat else _Completion)
        if len(body) > MAX_FIELDS or (chat and len(body.get("chat_template_kwargs") or ()) > MAX_FIELDS):
            raise ApiError(400, f"The body, or its `chat_template_kwargs`, has over {MAX_FIELDS:,} fields.")
        if chat:
            refuse_unsupported(body)
            body.pop("prompt", None)  # Engines ignore it, but it would be counted in place of the messages.
        elif body.pop("messages", None):  # vLLM would tokenise them, and fetch their media.
            raise ApiError(400, "`messages` may not be set beside a `prompt`. Send them to /v1/chat/completions.")
        if chat and "tool_choice" in body:
            check_tool_choice(body)
        RESERVED.screen(body)
        if chat:
            _check_messages(body["messages"])
        _check_sequences(body)
        _check_stop_lists(body)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The request is not valid: {short_message(error)}.") from error
    except ServerError as error:
        raise ApiError(400, error.message) from error
    if not body.get("cache_salt"):
        body.pop("cache_salt", None)
    return body


ReserveBytes = Callable[[int], None]
"""Counts bytes that a request makes the router hold. It raises a 429 once its team holds too many."""


def decode_reserving(raw: bytes, reserve: ReserveBytes) -> Any:
    """For text whose bytes are reserved. Parsed, it can take twenty times as much."""
    document = decode_body(raw)
    reserve(max(0, bounded_json.memory_bytes(document) - len(raw)))
    return document


def decode_body(raw: bytes) -> Any:
    try:
        return bounded_json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except bounded_json.TooLarge as error:
        raise ApiError(413, f"The body is too large: {error}.") from error
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error


def check_length(document: Any, name: str, items_per_message: int = 1) -> None:
    """Refuses an overlong history before any work is spent on its messages."""
    history = document.get(name) if isinstance(document, dict) else None
    if isinstance(history, list) and len(history) > MAX_MESSAGES * items_per_message:
        cause = f"`{name}` has {len(history):,} items, and a request may have {MAX_MESSAGES:,} messages."
        raise ApiError(400, f"{cause} Shorten the conversation.")


def short_message(error: msgspec.ValidationError) -> str:
    """Cuts the middle out of msgspec's message, which quotes a bad value whole and ends with its place."""
    text, half = str(error), _MAX_QUOTED // 2
    return text if len(text) <= _MAX_QUOTED else f"{text[:half]}...{text[-half:]}"


def _check_sequences(body: Json) -> None:
    """An engine copies a request's settings for each sequence that it generates."""
    if (sequences := count_sequences(body)) > MAX_SEQUENCES:
        raise ApiError(400, f"`prompt` and `n` may ask for {MAX_SEQUENCES:,} completions in all. Split the request.")
    settings = {name: value for name, value in body.items() if name not in ("messages", "prompt")}
    if sequences > 1 and sequences * len(msgspec.json.encode(settings)) > MAX_BODY_BYTES:
        cause = f"The fields beside the prompt, once for each of {sequences} completions, are over the body's limit."
        raise ApiError(400, f"{cause} Lower `n`, or split the request.")


def _check_stop_lists(body: Json) -> None:
    """An engine goes through these at every token, while the rest of its batch waits."""
    for name in ("stop", "stop_token_ids", "bad_words"):
        if name in body and len(msgspec.json.encode(body[name])) > MAX_STOP_BYTES:
            raise ApiError(400, f"`{name}` is over the limit of {MAX_STOP_BYTES // 2**10} KiB. Shorten it.")


def count_sequences(body: Json) -> int:
    """How many replies an engine generates for it."""
    prompt = body.get("prompt")
    prompts = sum(not isinstance(one, int) for one in prompt) if isinstance(prompt, list) else 1
    return max(1, prompts) * max(body.get("n") or 1, body.get("best_of") or 1)


def _check_messages(messages: list[Json]) -> None:
    for message in messages:
        if isinstance(message.get("content"), list):
            for part in message["content"]:
                _check_part(part)
        for thought in map(message.get, FIELDS):
            if isinstance(thought, dict):  # vLLM takes `prompt_embeds` here too, and no other part.
                RESERVED.screen_part({"type": text_of(thought.get("type"))})
    normalise_history(messages)


def _check_part(part: Json) -> None:
    if part["type"] == "text" and part.get("text") is None:
        raise ApiError(400, "The request is not valid: a content part of type `text` has no `text`.")
    RESERVED.screen_part(part)
    for name in part.keys() & _MEDIA_FIELDS:
        media = part[name]
        for value in (media.get("url"), media.get("data")) if isinstance(media, dict) else (media,):
            # An engine would fetch any other URL, from inside the cluster.
            if value and not _is_inline(name, text_of(value)) and not text_of(value).startswith(_media_origins()):
                others = "".join(f", or start with {origin}" for origin in _media_origins())
                raise ApiError(400, f"`{name}` must be a data: URL{others}. Send the file inline, in base64.")


def _is_inline(field: str, value: str) -> bool:
    """The `input_` fields also take bare base64, which has no colon."""
    return value.startswith("data:") or (field.startswith("input_") and ":" not in value)


@cache
def _media_origins() -> tuple[str, ...]:
    """The closing slash ends the host, however an engine parses URLs."""
    return tuple(
        origin.rstrip("/") + "/" for origin in os.environ.get("CAIRN_MEDIA_ORIGINS", "").replace(",", " ").split()
    )
