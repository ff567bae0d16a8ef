"""A request as llama.cpp needs it spelled, whether the server is stock or inside Cairn's worker."""

from cairn_engines.adapter import EngineRequest, streamed
from cairn_engines.client import Client, ServerError
from cairn_engines.tool_choice import tool_choice, tool_name
from cairn_engines.wire import CHAT_PATH
from cairn_prompt import Json

_ABOUT_LOGPROBS = ("logprobs", "top_logprobs", "n_probs")


async def for_generating(request: EngineRequest, server: Client) -> Json:
    body = request.body
    if request.thinking_budget is not None:
        body = {"thinking_budget_tokens": request.thinking_budget} | body
    if request.path == CHAT_PATH and body.get("tool_choice"):
        body = _with_tools_narrowed(body)
        if body["tool_choice"] == "required":
            await _check_can_require(body, server)
    # While other slots are busy, the server notices that a client has left only if it streams to that client.
    # Its streams skip the log-probabilities of tokens that add no text, though, and refuse them beside tools.
    if body.get("stream"):
        return streamed(body)
    if _gives_logprobs(body):
        return body
    return streamed({name: value for name, value in body.items() if name not in _ABOUT_LOGPROBS})


def _gives_logprobs(body: Json) -> bool:
    """With no alternatives to list, the server leaves out those of the sampled tokens too."""
    if "messages" in body and body.get("logprobs") is True:
        count = body.get("top_logprobs")
    else:
        count = (body.get("logprobs") if body.get("n_probs") is None else body["n_probs"]) or 0
    return not (isinstance(count, int | float) and count < 1)


def _with_tools_narrowed(chat: Json) -> Json:
    """The server takes any `tool_choice` that names tools for `auto`.

    It makes its grammar from `tools`, so only those named stay there. The template gets them all as a variable, and so
    renders the same prompt.
    """
    mode, names = tool_choice(chat)
    if not names:
        return chat | {"tool_choice": mode if names is None else "none"}
    kwargs = (chat.get("chat_template_kwargs") or {}) | {"tools": list(map(_as_rendered, chat["tools"]))}
    named = [tool for tool in chat["tools"] if tool_name(tool) in names]
    return chat | {"tools": named, "tool_choice": mode, "chat_template_kwargs": kwargs}


def _as_rendered(tool: Json) -> Json:
    if (name := tool_name(tool)) is None:
        raise ServerError(400, "Each of the `tools` must be a function with a name.")
    given = tool["function"]
    function = {"name": name, "description": given.get("description", ""), "parameters": given.get("parameters", {})}
    return {"type": "function", "function": function}


async def _check_can_require(chat: Json, server: Client) -> None:
    """In these cases the server would answer with text."""
    shape = chat.get("response_format")
    if chat.get("json_schema") is not None or (isinstance(shape, dict) and shape.get("type") not in (None, "text")):
        raise ServerError(400, "`tool_choice` cannot require a call beside a `response_format` or a `json_schema`.")
    if (await server.call("/props")).get("chat_template_caps", {}).get("supports_tool_calls") is False:
        raise ServerError(400, "`tool_choice` requires a call, but the model's chat template has no tool calls.")
