"""From a request of OpenAI's Responses API to the chat form."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cairn_prompt import Json
from cairn_router.body import check_length
from cairn_router.dialects import chat_form
from cairn_router.dialects.chat_form import given, unsupported
from cairn_router.dialects.responses_tools import (
    CUSTOM_INPUT,
    Custom,
    Declared,
    Function,
    Namespace,
    flat_name,
    flattened,
)
from cairn_router.dialects.translation import arguments_of
from cairn_router.errors import ApiError
from cairn_router.tool_arguments import checked_arguments

_STATELESS = "Cairn stores no response: send the whole history in `input`."
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "Ask for a stream instead.",
    "prompt": "Send its text in `instructions`.",
    "context_management": "Compact the history in the client.",
    "moderation": "",
    "top_logprobs": "Use /v1/chat/completions.",
}
_IGNORED = (
    *_REFUSED, "client_metadata", "max_tool_calls", "metadata", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store", "stream_options",
)  # fmt: skip
_LOGPROBS = "message.output_text.logprobs"
# One reply is its reasoning, its text and its calls, and each call has a result that is a message.
_ITEMS_PER_MESSAGE = 3


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _Refusal(Struct, tag="refusal", rename={"text": "refusal"}):
    text: str


class _Image(Struct, tag="input_image"):
    image_url: str | None = None


_Content = str | list[_InputText | _OutputText | _Refusal | _Image]


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Thought(Struct):
    text: str


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Thought] | None = None
    summary: list[_Thought] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(Struct, tag="function_call_output"):
    call_id: str
    output: _Content


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


_Item = _Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput


class _FunctionChoice(Struct, tag="function"):
    name: str
    namespace: str | None = None


class _CustomChoice(_FunctionChoice, tag="custom"):
    pass


class _Effort(Struct):
    effort: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _TextConfig(Struct):
    format: _Format | None = None


class _Request(Struct):
    model: str
    input: str | Annotated[list[_Item], Meta(min_length=1)] | None = None
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Function | Custom | Namespace] | None = None
    tool_choice: Literal["auto", "none", "required"] | _FunctionChoice | _CustomChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Effort | None = None
    text: _TextConfig | None = None
    include: list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None


def to_chat(document: Any) -> tuple[Json, dict[str, Declared]]:
    """Also returns what the name of each of its functions stands for."""
    check_length(document, "input", _ITEMS_PER_MESSAGE)
    chat_form.imply_type(document, "input", "message")
    request = chat_form.checked(document, _Request)
    for name in filter(document.get, _REFUSED):
        raise unsupported(f"`{name}`", _REFUSED[name])
    if request.truncation == "auto":
        raise unsupported("`truncation: auto`", _REFUSED["context_management"])
    if _LOGPROBS in (request.include or ()):
        raise unsupported(f"`include: {_LOGPROBS}`", _REFUSED["top_logprobs"])
    if request.input is None:
        raise ApiError(400, "The request is not valid: Object missing required field `input`.")
    head = [_Message("system", request.instructions)] if request.instructions else []
    items = [_Message("user", request.input)] if isinstance(request.input, str) else request.input
    calls = [item for item in items if isinstance(item, _Call)]
    for call, text in zip(calls, checked_arguments([call.arguments for call in calls]), strict=True):
        call.arguments = text
    functions, declared = flattened(request.tools or ())
    choice = request.tool_choice
    named = isinstance(choice, _FunctionChoice) and chat_form.named_choice(flat_name(choice.namespace, choice.name))
    tools = {"tools": functions, "tool_choice": named or choice, "parallel_tool_calls": request.parallel_tool_calls}
    chat = given(
        model=request.model,
        messages=list(_messages([*head, *items])),
        max_tokens=request.max_output_tokens,
        reasoning_effort=request.reasoning and request.reasoning.effort,
        response_format=_response_format(request.text.format) if request.text and request.text.format else None,
        **(tools if functions else {}),
        **chat_form.streaming(request.stream),
    )
    return chat_form.passed_on(document, request, _IGNORED) | chat, declared


def _response_format(form: _Format) -> Json | None:
    if form.type != "json_schema":
        return None if form.type == "text" else {"type": form.type}
    schema = given(name=form.name, description=form.description, schema=form.schema, strict=form.strict)
    return {"type": form.type, "json_schema": schema}


def _messages(items: list[_Item]) -> Iterator[Json]:
    for from_model, run in groupby(items, _is_from_model):
        if from_model:
            yield from _reply(run)
            continue
        for item in run:
            if isinstance(item, _Message):
                yield {"role": item.role, "content": chat_form.content_of(_parts(item.content))}
            elif isinstance(item, _Output):
                yield chat_form.tool_message(item.call_id, _parts(item.output))


def _is_from_model(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _Output)


def _reply(items: Iterable[_Item]) -> Iterator[Json]:
    """Codex keeps the reasoning of a stream that failed. Reasoning that led to nothing is left out."""
    reasoning: list[str] = []
    text: list[str] = []
    calls: list[Json] = []
    previous = None
    for item in items:
        if isinstance(item, _Reasoning):
            thought = "\n\n".join(part.text for part in item.content or item.summary or ())
            reasoning = [*reasoning, thought] if text or calls else [thought]
        elif isinstance(item, _Message):
            content = chat_form.content_of(_parts(item.content))
            if not isinstance(content, str):
                raise unsupported("An `input_image` in an assistant's message")
            text.append("\n\n" + content if isinstance(previous, _Message) else content)
        elif isinstance(item, _Call | _CustomCall):
            arguments = _readable(item.arguments) if isinstance(item, _Call) else {CUSTOM_INPUT: item.input}
            calls.append(chat_form.tool_call(item.call_id, flat_name(item.namespace, item.name), arguments))
        previous = item
    if text or calls:
        yield chat_form.assistant_message(reasoning, text, calls)


def _readable(arguments: str) -> str:
    """Engines refuse a history with a call that was cut off, so it would end the conversation."""
    return arguments if arguments_of(arguments) else "{}"


def _parts(content: _Content) -> list[Json]:
    return [chat_form.text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: _InputText | _Refusal | _Image) -> Json:
    if not isinstance(part, _Image):
        return chat_form.text_part(part.text)
    if not part.image_url:
        raise unsupported("An `input_image` by `file_id`", "Send it in `image_url`, as a data: URL.")
    return chat_form.image_part(part.image_url)
