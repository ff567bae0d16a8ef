"""A request in the form that SGLang is sent, with its prompt as token ids wherever those can stand for it. Pure."""

from typing import NamedTuple

import msgspec

from cairn_engines.client import CONTEXT_EXCEEDED, ServerError
from cairn_engines.sglang.state import Settings
from cairn_engines.tokens import Tokens
from cairn_engines.wire import LIMIT_FIELDS
from cairn_prompt import Json
from cairn_prompt.canonical import content_parts

_MEDIA = ("image_url", "video_url", "audio_url", "input_audio")
_MAX_BYTES_PER_TOKEN, _MIN_TEXT_LIMIT_BYTES = 8, 2 * 2**20
_UNSTREAMED_FIELDS = ("return_token_ids", "return_prompt_token_ids")


class Call(NamedTuple):
    path: str
    body: Json
    tokens: Tokens


def is_exact(chat: Json) -> bool:
    """Ids cannot carry media, and the server needs to have rendered a message itself in order to continue it."""
    parts = (part for message in chat["messages"] for part in content_parts(message))
    return not chat.get("continue_final_message") and all(part["type"] == "text" for part in parts)


def check_streamable(body: Json) -> None:
    """Chats are always sent as streams. The server's own refusal would tell the caller not to stream."""
    if "messages" in body and (given := [name for name in _UNSTREAMED_FIELDS if body.get(name)]):
        instead = "`return_input_ids_in_sglext` or `return_output_ids_in_sglext`"
        raise ServerError(400, f"A chat on SGLang cannot have `{given[0]}`. Use {instead}.")


def text_bytes(request: Json) -> int:
    """At most what the server would tokenize."""
    parts = (part for message in request.get("messages", ()) for part in content_parts(message))
    return len(msgspec.json.encode(request)) - len(msgspec.json.encode([one for one in parts if one["type"] in _MEDIA]))


def check_size(size_bytes: int, settings: Settings) -> None:
    """The server tokenizes on the loop that serves every other request, at about a megabyte a second."""
    if size_bytes > max(_MIN_TEXT_LIMIT_BYTES, _MAX_BYTES_PER_TOKEN * settings.max_req_len):
        cause = f"The prompt has {size_bytes:,} bytes of text, and the model takes {settings.max_req_len:,} tokens."
        raise ServerError(400, f"{cause} Shorten the conversation.", CONTEXT_EXCEEDED)


def with_all_tools(chat: Json) -> Json:
    """The server renders only the tools that may be called, which would miss the cache."""
    return chat | {"tool_choice": "auto"} if chat.get("tools") else chat


def prompts_of(completion: Json) -> list[str | list[int]]:
    given = completion["prompt"]
    prompts = [given] if isinstance(given, str) or all(isinstance(item, int) for item in given) else given
    if not all(prompts):  # It would kill the server.
        raise ServerError(400, "`prompt` must not be empty, nor hold an empty one.")
    return list(prompts)


def token_ids(name: str, given: object) -> list[int]:
    if not isinstance(given, list) or all(isinstance(item, str) for item in given):
        return []
    if any(isinstance(item, str) for item in given):  # The server would read "7" as the id 7.
        raise ServerError(400, f"`{name}` must be all text, or all token ids.")
    return [token for item in given for token in (item if isinstance(item, list) else [item])]


def fitted(body: Json, prompt_tokens: int, settings: Settings) -> Json:
    """With no more output asked for than there is room, which the server would refuse."""
    if prompt_tokens >= settings.max_req_input_len:
        raise ServerError.too_long(prompt_tokens, settings.max_req_input_len)
    room = settings.max_req_input_len - prompt_tokens  # It allows for the tokens that speculation reserves.
    over = [name for name in LIMIT_FIELDS if isinstance(body.get(name), int) and body[name] > room]
    # Media take room that only the server knows. With no limit, a chat goes on to the end of the context.
    return body | dict.fromkeys(over, None if "messages" in body and not is_exact(body) else room)
