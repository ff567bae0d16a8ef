"""The fields of an engine's API that are not a caller's to set, and taking them out of a request. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Self

from cairn_engines.client import ServerError
from cairn_prompt import Json

MAX_LOGPROBS = 128

OWN_PROMPT = "it would replace the prompt that the messages make"
OWN_ADAPTER = "a model's weights are chosen by its name alone"
OWN_TEMPLATE = "the chat template belongs to the model's owner"
OWN_PREPROCESSING = "how media is processed is up to the model's owner"
OWN_TRANSFER = "the router alone moves state between servers"
OWN_EXTENSION = "it steers code inside the engine, which all teams share"

# transformers takes these for itself, beside the template's variables. `padding` can fill a server's memory.
_TOKENIZER_ARGUMENTS = (
    "conversation",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
)
TRANSFORMERS_KWARGS = {
    "chat_template": OWN_TEMPLATE,
    "tools": "send `tools` beside the messages",
    **dict.fromkeys(_TOKENIZER_ARGUMENTS, "it is an argument of the engine's tokenizer, not a variable of a template"),
}


@dataclass(frozen=True)
class Reserved:
    """Each name comes with its reason. A null, false or empty value asks for nothing, and is never refused."""

    refused: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    """They cannot change the answer."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """The largest number, or the longest list."""
    template_kwargs: Mapping[str, str] = field(default_factory=dict)
    part_types: Mapping[str, str] = field(default_factory=dict)
    media_ids: Mapping[str, str] = field(default_factory=dict)
    """A caller's own name for a medium, in a content part or its source. It is dropped, so the bytes name it."""
    media_settings: Mapping[str, str] = field(default_factory=dict)
    """Refused in a medium's source."""

    def __or__(self, other: Self) -> Self:
        return type(self)(*({**getattr(self, one.name), **getattr(other, one.name)} for one in fields(self)))

    def screen(self, body: Json) -> None:
        _refuse(body, self.refused)
        for name in body.keys() & self.dropped.keys():
            del body[name]
        for name in body.keys() & self.limits.keys():
            _check_limit(name, body[name], self.limits[name])
        if isinstance(kwargs := body.get("chat_template_kwargs"), dict):
            _refuse(kwargs, self.template_kwargs, "chat_template_kwargs.")

    def screen_part(self, part: Json) -> None:
        if reason := self.part_types.get(part["type"]):
            raise ServerError(400, f"A content part may not be of type `{part['type']}`: {reason}.")
        if isinstance(source := part.get(part["type"]), dict):
            _refuse(source, self.media_settings, f"{part['type']}.")
        for holder in (part, source) if isinstance(source, dict) else (part,):
            for name in holder.keys() & self.media_ids.keys():
                if holder.pop(name) and not _has_content(part):
                    raise ServerError(400, f"A part cannot be given by its `{name}` alone: {self.media_ids[name]}.")


def _refuse(holder: Json, reasons: Mapping[str, str], place: str = "") -> None:
    for name in sorted(holder.keys() & reasons.keys()):
        if holder.pop(name):
            raise ServerError(400, f"`{place}{name}` may not be set: {reasons[name]}.")


def _check_limit(name: str, value: object, limit: int) -> None:
    """Engines read a string as a number, and llama.cpp wraps a large negative one round to a positive one."""
    size = len(value) if isinstance(value, list) else value or 0
    if not isinstance(size, int | float) or not -1 <= size <= limit:
        allowed = f"have at most {limit:,} items" if isinstance(value, list) else f"be a number from -1 to {limit:,}"
        raise ServerError(400, f"`{name}` must {allowed}.")


def _has_content(part: Json) -> bool:
    source = part.get(part["type"]) or part.get("image_url")
    return bool(source.get("url") or source.get("data") if isinstance(source, dict) else source)
