"""The parts of OpenAI's chat API that engines refuse for good, or ignore without a word."""

import msgspec

from cairn_prompt import Json
from cairn_prompt.arguments import check_size, readable_arguments
from cairn_prompt.bounded_json import TooLarge
from cairn_prompt.canonical import content_parts
from cairn_router.protocol.errors import ApiError
from cairn_router.protocol.foreign_blocks import as_text

CUSTOM_INPUT = "input"
"""A custom tool takes free text. To the model it is a function with this one parameter."""

_REFUSED = {
    "functions": "Declare them in `tools`.",
    "function_call": "Use `tool_choice`.",
    "audio": "Replies are text.",
    "web_search_options": "Declare a tool that the client runs.",
    "moderation": "",
}
# The types of content part that some engine reads.
_PARTS = {"text", "thinking", "image_url", "input_image", "audio_url", "input_audio", "video_url", "input_video"}
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_NON_CONTENT_FIELDS = ("refusal", "function_call", "audio")


def unsupported(what: str, remedy: str = "") -> ApiError:
    return ApiError(400, f"{what} is not supported. {remedy}".strip(), "unsupported_parameter")


def refuse_unsupported(body: Json) -> None:
    for name, remedy in _REFUSED.items():
        if body.get(name) not in (None, [], "none"):
            raise unsupported(f"`{name}`", remedy)
    if body.get("modalities") not in (None, [], ["text"]):
        raise unsupported("`modalities`, other than `text`,", _REFUSED["audio"])
    for name, values in (("tools", body.get("tools") or ()), ("tool_choice", [body.get("tool_choice")])):
        for value in values:
            if isinstance(value, dict) and value.get("type") == "custom":
                raise unsupported(f"The type `custom`, in `{name}`,", "Use the type `function`.")


def normalise_history(messages: list[Json]) -> None:
    """Rewrites the messages in place, into a form that every engine takes."""
    functions: list[Json] = []
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            message["content"] = list(map(_normal_part, parts))
        if message["role"] == "assistant":
            _normalise_reply(message)
        functions += map(_function, message.get("tool_calls") or ())
    try:
        check_size(function["arguments"] for function in functions)
    except TooLarge as error:
        raise ApiError(413, f"The JSON in the tool calls' arguments is too large: {error}.") from error
    for function in functions:
        function["arguments"] = readable_arguments(function["arguments"])


def _normalise_reply(message: Json) -> None:
    for name in filter(message.get, _NON_CONTENT_FIELDS):
        message["content"] = [*content_parts(message), _text_part({"type": name, name: message.pop(name)})]
    if "tool_calls" in message and not message["tool_calls"]:  # vLLM cannot render a null for gpt-oss.
        del message["tool_calls"]
    # A reply that ended while the model was reasoning has neither.
    if not message.get("content") and not message.get("tool_calls"):
        message["content"] = ""


def _normal_part(part: Json) -> Json:
    if part["type"] == "input_image" and isinstance(url := part.get("image_url"), str):
        return {"type": "image_url", "image_url": {"url": url}}
    return part if part["type"] in _PARTS else _text_part(part)


def _text_part(part: Json) -> Json:
    text = part.get(_TEXT_FIELDS[part["type"]]) if part["type"] in _TEXT_FIELDS else None
    return {"type": "text", "text": text if isinstance(text, str) else as_text(part)}


def _function(call: Json) -> Json:
    """Rewrites the call as a function's, with its arguments in a string, and returns the function."""
    if not call.get("function"):
        custom = call.pop("custom", None)
        if not isinstance(custom, dict) or not isinstance(custom.get("name"), str):
            raise ApiError(400, "The request is not valid: one of the `tool_calls` has no `function`.")
        arguments = msgspec.json.encode({CUSTOM_INPUT: custom.get("input")}).decode()
        call.update(type="function", function={"name": custom["name"], "arguments": arguments})
    function: Json = call["function"]
    call["type"] = call.get("type") or "function"
    if not isinstance(function.get("arguments"), str):
        function["arguments"] = readable_arguments(function.get("arguments"))
    return function
