"""From a request of OpenAI's Responses API to the chat form."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cairn_prompt import Json
from cairn_router.protocol.chat_request import unsupported
from cairn_router.protocol.dialects import chat_form
from cairn_router.protocol.dialects.chat_form import given
from cairn_router.protocol.dialects.responses_items import Item, Message, Other, messages, wrap_other_items
from cairn_router.protocol.dialects.responses_tools import Declared, Tool, flat_name, flattened
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.validation import check_length
from cairn_store.connection import MAX_RECORD_BYTES

STATELESS = "Send the whole history in `input`."
_REFUSED = {
    "conversation": STATELESS,
    "background": "Ask for a stream instead.",
    "prompt": "Send its text in `instructions`.",
    "context_management": "Compact the history in the client.",
    "moderation": "",
    "top_logprobs": "Use /v1/chat/completions.",
}
_IGNORED = (
    *_REFUSED, "access_programs", "background_options", "client_metadata", "image", "max_tool_calls", "metadata",
    "prompt_cache_retention", "safety_identifier", "service_tier", "storage_routing", "store", "stream_options",
)  # fmt: skip
_LOGPROBS = "message.output_text.logprobs"
# One reply is its reasoning, its text and its calls, and each call has a result that is a message.
_ITEMS_PER_MESSAGE = 3


class _FunctionChoice(Struct, tag="function"):
    name: str
    namespace: str | None = None


class _CustomChoice(_FunctionChoice, tag="custom"):
    pass


class _AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_FunctionChoice | _CustomChoice]


_Choice = Literal["auto", "none", "required"] | _FunctionChoice | _CustomChoice | _AllowedTools


class _Effort(Struct):
    effort: str | None = None
    experimental: Json | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _TextConfig(Struct):
    format: _Format | None = None


class _CacheOptions(Struct):
    prewarm: bool | None = None


class _Update(Struct):
    reasoning: _Effort | None = None
    text: _TextConfig | None = None
    tools: Json | None = None


class _Request(Struct):
    model: str
    input: str | Annotated[list[Item], Meta(min_length=1)] | None = None
    previous_response_id: str | None = None
    instructions: str | None = None
    stream: bool | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Tool] | None = None
    tool_choice: _Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Effort | None = None
    text: _TextConfig | None = None
    include: list[str] | None = None
    prompt_cache_options: _CacheOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None


class _Salted(Struct):
    cache_salt: str | None = None


def cache_salt(document: Any) -> str | None:
    return chat_form.checked(document, _Salted).cache_salt


class Continuation(Struct):
    """What it takes to find a request's history."""

    model: str
    previous_response_id: str


def continued(document: Any) -> Continuation | None:
    names_one = isinstance(document, dict) and document.get("previous_response_id")
    return chat_form.checked(document, Continuation) if names_one else None


def to_chat(document: Any, earlier_items: list[Json]) -> tuple[Json, dict[str, Declared]]:
    """Also returns what the name of each of its functions stands for."""
    request = _checked(document, has_history=bool(earlier_items))
    head = [Message("system", request.instructions)] if request.instructions else []
    items: list[Item] = [Message("user", request.input)] if isinstance(request.input, str) else request.input or []
    if earlier_items:
        check_input_length({"input": [*earlier_items, *items]})
        items = chat_form.checked(_typed({"input": earlier_items})["input"], list[Item]) + items
    history, added = _apply_settings(items, request)
    if request.reasoning and request.reasoning.experimental:
        raise unsupported("`reasoning.experimental`")
    functions, declared = flattened(request.tools or (), added)
    choice = request.tool_choice and _tool_choice(request.tool_choice)
    tools = {"tools": functions or None, "tool_choice": choice, "parallel_tool_calls": request.parallel_tool_calls}
    prewarm = request.prompt_cache_options and request.prompt_cache_options.prewarm
    chat = given(
        model=request.model,
        messages=messages([*head, *history]),
        max_tokens=0 if prewarm else request.max_output_tokens,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        response_format=_response_format(request.text.format) if request.text and request.text.format else None,
        **(tools if functions or choice not in (None, "auto", "none") else {}),
        **chat_form.streaming(request.stream),
    )
    return chat_form.passed_on(document, request, _IGNORED) | chat, declared


def check_input_length(document: Any) -> None:
    check_length(document, "input", _ITEMS_PER_MESSAGE)


def _typed(document: Any) -> Any:
    chat_form.imply_type(document, "input", "message")
    if isinstance(document, dict):
        wrap_other_items(document.get("input"))
    return document


def _checked(document: Any, *, has_history: bool) -> _Request:
    check_input_length(document)
    if has_history and document.get("input") == []:
        del document["input"]
    request = chat_form.checked(_typed(document), _Request)
    chat_form.refuse_given(document, _REFUSED)
    if request.truncation == "auto":
        raise unsupported("`truncation: auto`", _REFUSED["context_management"])
    if _LOGPROBS in (request.include or ()):
        raise unsupported(f"`include: {_LOGPROBS}`", _REFUSED["top_logprobs"])
    if request.previous_response_id and not has_history:
        cause = (
            f"`previous_response_id` {request.previous_response_id[:200]!r} was not found. It, or one before it, had"
            f" `store: false` or another `cache_salt`, did not end, was over {MAX_RECORD_BYTES // 2**20} MiB, or is no"
            " longer kept."
        )
        raise ApiError(400, f"{cause} {STATELESS}", "previous_response_not_found")
    if request.input is None and not has_history:
        raise ApiError(400, "The request is not valid: Object missing required field `input`.")
    return request


def _apply_settings(items: list[Item], request: _Request) -> tuple[list[Item], list[Tool]]:
    """Some items change the request. Returns the others, and the tools that were added."""
    history, added = [], []
    for item in items:
        match item.block if isinstance(item, Other) else None:
            case {"type": "additional_tools", "tools": tools}:
                added += chat_form.checked(tools, list[Tool])
            case {"type": "configuration_update"} as block:
                _update(request, chat_form.checked(block, _Update))
            case {"type": "compaction_trigger"} if item is items[-1]:
                raise unsupported("`compaction_trigger`", _REFUSED["context_management"])
            case {"type": "tool_search_output", "tools": tools}:
                added += chat_form.checked(tools, list[Tool])
                history.append(item)
            case _:
                history.append(item)
    return history, added


def _update(request: _Request, update: _Update) -> None:
    if update.tools is not None:
        raise unsupported("`tools`, in a `configuration_update`,", "Change the request's own `tools`.")
    request.reasoning, request.text = update.reasoning or request.reasoning, update.text or request.text


def _tool_choice(choice: _Choice) -> str | Json:
    if isinstance(choice, _AllowedTools):
        allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else chat_form.named_choice(flat_name(choice.namespace, choice.name))


def _response_format(form: _Format) -> Json | None:
    if form.type != "json_schema":
        return None if form.type == "text" else {"type": form.type}
    schema = given(name=form.name, description=form.description, schema=form.schema, strict=form.strict)
    return {"type": form.type, "json_schema": schema}
