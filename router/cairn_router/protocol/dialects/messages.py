"""Anthropic's Messages API: its replies, events and errors."""

import re
from typing import Any

from cairn_engines.client import CONTEXT_EXCEEDED
from cairn_prompt import Json
from cairn_prompt.arguments import parsed_arguments
from cairn_prompt.restoration import thought_digest
from cairn_router.protocol.dialects.messages_request import to_chat
from cairn_router.protocol.dialects.translation import KINDS, Block, Translation
from cairn_router.protocol.errors import ApiError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_IN_HISTORY = '{"messages": [{"content": [{"input": %s}]}]}'
_COUNTS = re.compile(r"The prompt has (\d+) tokens, and the model takes (\d+)")


class Messages(Translation):
    def __init__(self, request_id: str, *, counting: bool = False) -> None:
        super().__init__()
        self._request_id, self._counting = request_id, counting
        self.headers = {"request-id": request_id}
        self._model, self._stop_sequences = "", list[str]()
        self._edits: Json = {}
        self._content: list[Json] = []

    def to_chat(self, document: Any) -> Json:
        chat = to_chat(document, counting=self._counting)
        self._model, self._stop_sequences = chat["model"], chat.get("stop", [])
        thinking = document.get("thinking") or {"type": "disabled"}
        self.thinking_budget = thinking.get("budget_tokens")
        if chat.get("max_tokens") == 0:
            self._hidden = KINDS
        elif thinking["type"] == "disabled" or thinking.get("display") == "omitted":
            self._hidden = ["reasoning"]
        if document.get("context_management"):
            self._edits = {"context_management": {"applied_edits": []}}
        return chat

    def answered_by(self, model: str) -> None:
        self._model = model

    def error_body(self, error: ApiError) -> Json:
        """In a stream, Claude Code retries only `overloaded_error`. It compacts on "prompt is too long"."""
        other = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = "overloaded_error" if error.code == 503 else _ERROR_TYPES.get(error.status, other)
        message = error.message
        if error.code == CONTEXT_EXCEEDED:
            counts = _COUNTS.search(message)
            excess = f": {counts[1]} tokens > {counts[2]} maximum" if counts else ""
            message = f"prompt is too long{excess}. {message}"
        detail = {"type": kind, "message": message, "code": error.code}
        return {"type": "error", "error": detail, "request_id": self._request_id}

    def _can_carry(self, call: Block) -> bool:
        """The arguments must also be within the limit on depth where they come back, inside a request."""
        return all(parsed_arguments(text) is not None for text in (call.text, _IN_HISTORY % call.text))

    def _streams(self, call: Block) -> bool:
        """Clients make an object of whatever part has arrived, and run that."""
        return False

    def _on_begin(self) -> None:
        self._emit("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}))

    def _on_waiting(self) -> None:
        self._emit("ping")

    def _on_open(self, block: Block) -> None:
        empty = _content(Block(block.kind, [], block.call_id, block.name))
        self._emit("content_block_start", index=len(self._content), content_block=empty)

    def _on_piece(self, block: Block, piece: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._emit("content_block_delta", index=len(self._content), delta={"type": kind, name: piece})

    def _on_close(self, block: Block, *, cut: bool) -> None:
        index, content = len(self._content), _content(block)
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": content["signature"]}
            self._emit("content_block_delta", index=index, delta=delta)
        self._emit("content_block_stop", index=index)
        self._content.append(content)

    def _on_end(self) -> Json:
        # vLLM and SGLang name what stopped the reply, which may also be a token, or a sequence of the template's.
        met = self._choice.get("stop_reason") or self._choice.get("matched_stop")
        sequence = met if isinstance(met, str) and met in self._stop_sequences and not self._calls else None
        natural = "tool_use" if self._calls else "stop_sequence" if sequence else "end_turn"
        stop = {"stop_reason": _STOP_REASONS.get(self._choice["finish_reason"], natural), "stop_sequence": sequence}
        message = self._message(self._content, stop) | self._edits
        self._emit("message_delta", delta=stop, usage=message["usage"], **self._edits)
        self._emit("message_stop")
        return message

    def _on_error(self, error: ApiError) -> None:
        self._events.append(self.error_body(error))

    def _message(self, content: list[Json], stop: Json) -> Json:
        prompt, cached, output = self._tokens
        usage = {
            "input_tokens": prompt - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output,
        }
        head = {"id": "msg_" + self._request_id.removeprefix("req_"), "type": "message", "role": "assistant"}
        return head | {"model": self._model, "content": content, **stop, "usage": usage}


def _content(block: Block) -> Json:
    text = block.text
    if block.kind == "reasoning":
        # Clients drop unsigned reasoning, or make text of it. Nothing checks the signature when it comes back.
        return {"type": "thinking", "thinking": text, "signature": text and thought_digest(text)}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parsed_arguments(text) or {}}
