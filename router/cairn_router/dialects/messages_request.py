"""From a request of Anthropic's Messages API to the chat form."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cairn_prompt import Json
from cairn_router.body import check_length
from cairn_router.dialects import chat_form
from cairn_router.dialects.chat_form import content_of, given, text_part, unsupported
from cairn_router.errors import ApiError

_REFUSED = ("container", "mcp_servers")
_IGNORED = ("cache_control", "context_management", "diagnostics", "inference_geo", "metadata", "service_tier", "speed")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Templates know the switch by one name or the other.
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_REMINDER = "<system-reminder>"


class _Text(Struct, tag="text"):
    text: str


class _Base64(Struct, tag="base64"):
    media_type: str
    data: str


class _Url(Struct, tag="url"):
    url: str


class _Image(Struct, tag="image"):
    source: _Base64 | _Url


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _Redacted(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _User(Struct, tag="user", tag_field="role"):
    content: str | list[_Text | _Image | _ToolResult]


class _Assistant(Struct, tag="assistant", tag_field="role"):
    content: str | list[_Text | _Thinking | _Redacted | _ToolUse]


class _System(Struct, tag="system", tag_field="role"):
    content: str | list[_Text]


class _Tool(Struct, tag="custom"):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: str


class _Format(Struct, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


_Turn = _User | _Assistant | _System


class _Request(Struct):
    model: str
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[_Text] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def to_chat(document: Any, *, counting: bool) -> Json:
    check_length(document, "messages")
    chat_form.imply_type(document, "tools", "custom")
    request = chat_form.checked(document, _Request)
    for name in filter(document.get, _REFUSED):
        raise unsupported(f"`{name}`")
    if request.max_tokens is None and not counting:
        raise ApiError(400, "The request is not valid: Object missing required field `max_tokens`.")
    turns = [_System(request.system), *request.messages] if request.system else request.messages
    config, thinking = request.output_config or _OutputConfig(), request.thinking
    form = config.format or request.output_format
    switches = dict.fromkeys(_THINKING_SWITCHES, thinking.type != "disabled") if thinking else {}
    messages = [message for turn in _joined(turns) for message in _messages(turn)]
    goes_on = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return chat_form.passed_on(document, request, _IGNORED) | given(
        model=request.model,
        messages=messages,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or None,
        reasoning_effort=config.effort,
        chat_template_kwargs=switches | (request.chat_template_kwargs or {}) or None,
        response_format=form and {"type": "json_schema", "json_schema": {"name": "output", "schema": form.schema}},
        **({"continue_final_message": True, "add_generation_prompt": False} if goes_on else {}),
        **_tools(request),
        **chat_form.streaming(request.stream),
    )


def _tools(request: _Request) -> Json:
    if not request.tools:
        return {}
    tools = [chat_form.function_tool(one.name, one.description, one.input_schema, one.strict) for one in request.tools]
    if (choice := request.tool_choice) is None:
        return {"tools": tools}
    if choice.type == "tool" and not choice.name:
        raise ApiError(400, "The request is not valid: a `tool_choice` of type `tool` has no `name`.")
    return {
        "tools": tools,
        "tool_choice": _CHOICES.get(choice.type) or chat_form.named_choice(choice.name or ""),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }


def _joined(turns: Sequence[_Turn]) -> Iterator[_Turn]:
    """In this API, consecutive messages of one role are one turn."""
    for role, run in groupby(turns, type):
        yield role([block for turn in run for block in _blocks(turn)])


def _blocks(turn: _Turn) -> list[Any]:
    return [_Text(turn.content)] if isinstance(turn.content, str) else turn.content


def _messages(turn: _Turn) -> list[Json]:
    blocks = _blocks(turn)
    if isinstance(turn, _System):
        return [{"role": "system", "content": content_of(_parts(blocks))}]
    if isinstance(turn, _Assistant):
        reasoning = (block.thinking for block in blocks if isinstance(block, _Thinking))
        text = (block.text for block in blocks if isinstance(block, _Text))
        calls = [chat_form.tool_call(one.id, one.name, one.input) for one in blocks if isinstance(one, _ToolUse)]
        return [chat_form.assistant_message(reasoning, text, calls)]
    results = [(block.tool_use_id, _result(block)) for block in blocks if isinstance(block, _ToolResult)]
    said = _parts([block for block in blocks if isinstance(block, _Text | _Image)])
    user = [{"role": "user", "content": content_of(said)}]
    # Claude Code's reminders are not the user's words, and a user message of their own would end the tool loop.
    if results and all(part.get("text", "").lstrip().startswith(_REMINDER) for part in said):
        results[-1][1].extend(said)
        user = []
    return [chat_form.tool_message(*result) for result in results] + user


def _result(result: _ToolResult) -> list[Json]:
    """The chat form has no flag for a failure, so the model is told in words."""
    return ([text_part("The tool failed.")] if result.is_error else []) + _parts(result.content or [])


def _parts(content: str | Sequence[_Text | _Image]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(block: _Text | _Image) -> Json:
    if isinstance(block, _Text):
        return text_part(block.text)
    source = block.source
    url = source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}"
    return chat_form.image_part(url)
