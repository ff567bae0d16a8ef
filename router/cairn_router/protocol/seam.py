"""Joining a second worker's stream to a first one's. Pure.

The second streams the reply from its start. What the client has is checked against that and left out, so a reply
that would not fit ends with an error, and never with wrong text.
"""

import msgspec

from cairn_engines.adapter import CannotContinue
from cairn_engines.continuation import MAX_CHARACTERS
from cairn_prompt import Json
from cairn_prompt.canonical import content_parts
from cairn_prompt.unfinished import ToolCall, Unfinished
from cairn_router.protocol.reply import index_of

_PROSE = ("reasoning_content", "reasoning", "content")
_SHARED = ("id", "object", "created", "model")
_GRAMMARS = ("grammar", "json_schema", "structured_outputs", "structural_tag", "regex", "ebnf")
_OWN_FORMS = (
    *("logprobs", "n_probs", "prompt_logprobs", "echo", "use_beam_search", "truncate_prompt_tokens"),
    *("continue_final_message", "return_token_ids", "return_prompt_text", "return_output_ids_in_sglext"),
)
_MAX_CALLS = 256
_DIFFERS = "another worker read it otherwise"


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(msgspec.Struct):
    reasoning_content: str | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[_Call] | None = None


def obstacle(body: Json) -> str | None:
    """Why no other worker could add to this chat's reply."""
    if given := [name for name in _OWN_FORMS if body.get(name)]:
        return f"the request has `{given[0]}`"
    if _has_grammar(body):
        return "it follows a grammar"
    if body["messages"][-1]["role"] == "assistant":
        return "the request ends with the assistant's message"
    parts = (part for message in body["messages"] for part in content_parts(message))
    return "the request has media" if any(part["type"] not in ("text", "thinking") for part in parts) else None


def _has_grammar(chat: Json) -> bool:
    shape, tools = chat.get("response_format"), chat.get("tools") or ()
    return (
        any(map(chat.get, _GRAMMARS))
        or (isinstance(shape, dict) and shape.get("type") not in (None, "text"))
        or chat.get("tool_choice") not in (None, "auto", "none")
        or any(isinstance(tool.get("function"), dict) and tool["function"].get("strict") for tool in tools)
    )


class _Overlap:
    """One text that the client has. Parsers differ in the white space that they keep, so that is not compared."""

    def __init__(self, text: str | None) -> None:
        text = text or ""
        self._characters, self._at = "".join(text.split()), 0
        self._last_spaces = len(text) - len(text.rstrip())

    @property
    def is_passed(self) -> bool:
        return self._at == len(self._characters)

    def beyond(self, piece: str) -> str:
        if len(piece) > 2 * MAX_CHARACTERS:
            raise CannotContinue(_DIFFERS)
        for at, character in enumerate(piece):
            if not self.is_passed:
                if character == self._characters[self._at]:
                    self._at += 1
                elif not character.isspace():
                    raise CannotContinue(_DIFFERS)
            elif self._last_spaces and character.isspace():
                self._last_spaces -= 1
            else:
                self._last_spaces = 0
                return piece[at:]
        return ""


class Seam:
    def __init__(self, so_far: Json) -> None:
        """`so_far` is what the client has, as a whole reply of one choice."""
        self._shared = {name: so_far[name] for name in _SHARED if name in so_far} | {"object": "chat.completion.chunk"}
        self._given: Json = next((choice["message"] for choice in so_far["choices"] if "message" in choice), {})
        message = self._message = msgspec.convert(self._given, _Message)
        self._calls = message.tool_calls or []
        texts = [*(getattr(message, name) for name in _PROSE), *(call.function.arguments for call in self._calls)]
        if len(self._calls) > _MAX_CALLS or sum(len(text or "") for text in texts) > MAX_CHARACTERS:
            raise CannotContinue("it is too long")
        self._prose = {name: _Overlap(getattr(message, name)) for name in _PROSE}
        self._arguments = [_Overlap(call.function.arguments) for call in self._calls]
        self._unnamed = {index for index, call in enumerate(self._calls) if call.function.name}

    @property
    def reply(self) -> Unfinished:
        message, named = self._message, (call for call in self._calls if call.function.name)
        calls = (ToolCall(one.id or "", one.function.name or "", one.function.arguments or "") for one in named)
        return Unfinished(message.reasoning_content or message.reasoning or "", message.content or "", tuple(calls))

    @property
    def as_chunk(self) -> Json:
        """What the client has."""
        return self._shared | {"choices": [{"index": 0, "delta": self._given}]}

    def trim(self, chunk: Json) -> None:
        """Leaves in one of the second worker's chunks what is new to the client."""
        chunk |= self._shared
        if len(choices := chunk.get("choices") or ()) > 1:
            raise CannotContinue(_DIFFERS)
        for choice in choices:
            delta = choice["delta"] = choice.get("delta") or {}
            msgspec.convert(delta, _Message)
            if self._given:
                delta.pop("role", None)  # The official SDKs would append it to the first.
            for name in filter(delta.get, _PROSE):
                delta[name] = self._prose[name].beyond(delta[name])
            calls = [self._trim_call(index_of(one, at), one) for at, one in enumerate(delta.pop("tool_calls", 0) or ())]
            if calls := list(filter(None, calls)):
                delta["tool_calls"] = calls
            is_new = calls or any((delta.get(name) or "").strip() for name in _PROSE)
            if (is_new or choice.get("finish_reason") in ("stop", "tool_calls")) and not self._is_passed:
                raise CannotContinue(_DIFFERS)

    def _trim_call(self, index: int, call: Json) -> Json | None:
        if index not in range(len(self._calls)):
            return call
        function = call.get("function") or {}
        name, known = function.get("name"), self._calls[index].function.name
        if name and known and name != known:
            raise CannotContinue(_DIFFERS)
        self._unnamed -= {index} if name else set()
        rest = {
            "name": None if known else name,
            "arguments": self._arguments[index].beyond(function.get("arguments") or ""),
        }
        new = {key: text for key, text in rest.items() if text}
        return {"index": index, "function": new} if new else None

    @property
    def _is_passed(self) -> bool:
        return not self._unnamed and all(one.is_passed for one in (*self._prose.values(), *self._arguments))
