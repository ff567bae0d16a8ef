"""The items of a history in OpenAI's Responses API, and their messages in the chat form."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from cairn_prompt import Json
from cairn_prompt.arguments import parsed_arguments
from cairn_router.protocol.chat_request import CUSTOM_INPUT, unsupported
from cairn_router.protocol.dialects import chat_form, invalid_calls
from cairn_router.protocol.dialects.chat_form import content_of, text_part, wrap_unknown
from cairn_router.protocol.dialects.responses_tools import flat_name
from cairn_router.protocol.foreign_blocks import as_text


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(_InputText, tag="output_text"):
    pass


class _Refusal(Struct, tag="refusal", rename={"text": "refusal"}):
    text: str


class _Image(Struct, tag="input_image"):
    image_url: str | None = None


class Other(Struct, tag="other"):
    """An item or a part of any type that has no struct."""

    block: Json


_Content = str | list[_InputText | _OutputText | _Refusal | _Image | Other]


class Message(Struct, tag="message"):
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
    output: _Content
    call_id: str | None = None
    name: str | None = None


class _CustomOutput(_Output, tag="custom_tool_call_output"):
    pass


Item = Message | _Reasoning | _Call | _CustomCall | _Output | _CustomOutput | Other

_PARTS = ("input_text", "output_text", "refusal", "input_image")
_ITEMS = (
    "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
)  # fmt: skip


def wrap_other_items(items: Any) -> None:
    for item in wrap_unknown(items, _ITEMS):
        if item["type"] != "reasoning":
            wrap_unknown(item.get("content") or item.get("output"), _PARTS)


def messages(items: list[Item]) -> list[Json]:
    found: list[Json] = []
    invalid: set[str] = set()
    called: set[str] = set()
    for from_model, run in groupby(items, _is_from_model):
        if from_model:
            found.append(_reply(run, invalid))
            called.update(call["id"] for call in found[-1].get("tool_calls", ()))
        else:
            found += _from_client(run, called, invalid)
    # Codex asks again with the reasoning of a stream that failed.
    if found and found[-1]["role"] == "assistant" and not (found[-1]["content"] or "tool_calls" in found[-1]):
        found.pop()
    return found


def _is_from_model(item: Item) -> bool:
    if isinstance(item, Other):
        return bool(item.block["type"].endswith("_call"))
    return item.role == "assistant" if isinstance(item, Message) else not isinstance(item, _Output)


def _from_client(items: Iterable[Item], called: set[str], invalid: set[str]) -> list[Json]:
    """An item that is no message joins the message before it: a user message of its own would end a tool loop.

    So does an output whose call is not in the history, which some templates would refuse as a tool's message.
    """
    found: list[tuple[Json, list[Json]]] = []
    for item in items:
        if isinstance(item, Message):
            found.append(({"role": item.role}, _parts(item.content)))
        elif isinstance(item, _Output) and item.call_id in called:
            note = [text_part(invalid_calls.RESULT)] if item.call_id in invalid else []
            found.append(({"role": "tool", "tool_call_id": item.call_id}, note + _parts(item.output)))
        elif isinstance(item, _Output | Other):
            if not found or found[-1][0]["role"] not in ("user", "tool"):
                found.append(({"role": "user"}, []))
            found[-1][1].extend(_non_message_parts(item))
    return [head | {"content": content_of(parts)} for head, parts in found]


def _non_message_parts(item: _Output | Other) -> list[Json]:
    if isinstance(item, Other):
        return [_part(item)]
    return [text_part(f"The output of {item.name or item.call_id or 'a tool'}:"), *_parts(item.output)]


def _reply(items: Iterable[Item], invalid: set[str]) -> Json:
    """Reasoning that led to nothing gives way to the next. Adds the ids of its invalid calls to `invalid`."""
    reasoning: list[str] = []
    text: list[str] = []
    calls: list[Json] = []
    follows_text = False
    for item in items:
        if isinstance(item, _Reasoning):
            if not (text or calls):
                reasoning.clear()
            reasoning.append("\n\n".join(part.text for part in item.content or item.summary or ()))
        elif isinstance(item, Message | Other):
            content = content_of(_parts(item.content if isinstance(item, Message) else [item]))
            if not isinstance(content, str):
                raise unsupported("An `input_image` in an assistant's message")
            text.append("\n\n" + content if follows_text else content)
        elif isinstance(item, _CustomCall):
            name = flat_name(item.namespace, item.name)
            calls.append(chat_form.tool_call(item.call_id, name, {CUSTOM_INPUT: item.input}))
        elif isinstance(item, _Call):
            calls.append(_call(item, invalid))
        follows_text = isinstance(item, Message | Other)
    return chat_form.assistant_message(reasoning, text, calls)


def _call(call: _Call, invalid: set[str]) -> Json:
    arguments = parsed_arguments(call.arguments) if call.name == invalid_calls.NAME else None
    if own := invalid_calls.unwrapped(call.name, arguments):
        invalid.add(call.call_id)
        return chat_form.tool_call(call.call_id, *own)
    return chat_form.tool_call(call.call_id, flat_name(call.namespace, call.name), call.arguments)


def _parts(content: _Content) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else list(map(_part, content))


def _part(part: _InputText | _Refusal | _Image | Other) -> Json:
    if isinstance(part, Other):
        return text_part(as_text(part.block))
    if not isinstance(part, _Image):
        return text_part(part.text)
    if not part.image_url:
        raise unsupported("An `input_image` by `file_id`", "Send it in `image_url`, as a data: URL.")
    return chat_form.image_part(part.image_url)
