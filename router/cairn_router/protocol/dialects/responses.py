"""OpenAI's Responses API: its replies, events and errors."""

import itertools
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from cairn_engines.client import CONTEXT_EXCEEDED
from cairn_prompt import Json
from cairn_prompt.arguments import parsed_arguments
from cairn_prompt.bounded_json import memory_bytes
from cairn_router.protocol.chat_request import CUSTOM_INPUT
from cairn_router.protocol.dialects.chat_form import given
from cairn_router.protocol.dialects.responses_references import item_id, referred_requests, resolve
from cairn_router.protocol.dialects.responses_request import check_input_length, to_chat
from cairn_router.protocol.dialects.responses_tools import Declared
from cairn_router.protocol.dialects.translation import KINDS, Block, Kind, Translation
from cairn_router.protocol.errors import ApiError

_ECHOED: Json = {
    "model": "", "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True,
    "reasoning": None, "temperature": None, "text": None, "tool_choice": "auto", "tools": [], "top_p": None,
    "previous_response_id": None,
}  # fmt: skip
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class Responses(Translation):
    def __init__(self, request_id: str, *, for_codex: bool = False) -> None:
        super().__init__()
        self._id, self._for_codex = request_id.removeprefix("req_"), for_codex
        self._created_at = int(time.time())
        self._echo = _ECHOED
        self._stream = False
        self._declared: dict[str, Declared] = {}
        self._output: list[Json] = []
        self._numbers = itertools.count()
        self._closed = Counter[Kind]()
        self._recalled: Mapping[str, Json] = {}
        self.earlier_items: list[Json] = []
        """What `previous_response_id` stands for. It is set before `to_chat`."""
        self.own_input = b"[]"
        """The request's items as JSON, with their references resolved."""
        self.stores_history = False

    def references(self, document: Any) -> list[str]:
        check_input_length(document)
        return referred_requests(document)

    def recall(self, replies: Mapping[str, Json]) -> None:
        self._recalled = replies

    def to_chat(self, document: Any) -> Json:
        self.lost_replies = resolve(document, self._recalled)
        self.stores_reply = isinstance(document, dict) and document.get("store") is not False
        if self.stores_reply:  # Now, because the translation changes the items in place.
            self.own_input = msgspec.json.encode(_as_items(document.get("input")))
        chat, self._declared = to_chat(document, self.earlier_items)
        self.earlier_items, self._recalled = [], {}
        self._echo = _ECHOED | given(**{name: document.get(name) for name in _ECHOED})
        self._stream = "stream" in chat
        if chat.get("max_tokens") == 0:
            self._hidden = KINDS
        return chat

    def memory_bytes(self) -> int:
        return memory_bytes([self.own_input, self._echo, self._declared])

    def answered_by(self, model: str) -> None:
        self._echo = self._echo | {"model": model}

    def history_record(self) -> tuple[str, str, bytes]:
        """This response's id, that of the one before it, and the items that a client would resend for it."""
        items = msgspec.json.decode(self.own_input, type=list[msgspec.Raw])
        return (
            f"resp_{self._id}",
            self._echo["previous_response_id"] or "",
            msgspec.json.encode([*items, *self._output]),
        )

    def wants_as_event(self, error: ApiError) -> bool:
        """Codex knows an overlong prompt only in `response.failed`, and never compacts after a 400."""
        return self._for_codex and self._stream and error.code == CONTEXT_EXCEEDED

    def _emit(self, kind: str, /, **fields: object) -> None:
        super()._emit(kind, sequence_number=next(self._numbers), **fields)

    def _can_carry(self, call: Block) -> bool:
        return self._streams(call) or isinstance(_custom_input(call), str)

    def _streams(self, call: Block) -> bool:
        """A function's arguments are a string here, which the client parses. A custom tool's text is inside them."""
        return not self._tool(call).custom

    def _on_begin(self) -> None:
        self._emit("response.created", response=self._response("in_progress"))
        self._emit("response.in_progress", response=self._response("in_progress"))

    def _on_waiting(self) -> None:
        """An event, because a comment does not reset Codex's idle timer."""
        if self._begun:
            self._emit("response.in_progress", response=self._response("in_progress"))
        self._begin()

    def _on_open(self, block: Block) -> None:
        empty = Block(block.kind, [], block.call_id, block.name)
        item = self._item(empty, "in_progress")
        if block.kind == "call":
            self._emit("response.output_item.added", output_index=len(self._output), item=item)
        else:
            self._emit("response.output_item.added", output_index=len(self._output), item=item | {"content": []})
            self._emit_within(block, "content_part.added", part=item["content"][0])

    def _on_piece(self, block: Block, piece: str) -> None:
        if block.kind == "reasoning":
            self._emit_within(block, "reasoning_text.delta", delta=piece)
        elif block.kind == "text":
            self._emit_within(block, "output_text.delta", delta=piece, logprobs=[])
        elif not self._tool(block).custom:
            self._emit_within(block, "function_call_arguments.delta", delta=piece)

    def _on_close(self, block: Block, *, cut: bool) -> None:
        item = self._item(block, "incomplete" if cut else "completed")
        if block.kind == "reasoning":
            self._emit_within(block, "reasoning_text.done", text=block.text)
        elif block.kind == "text":
            self._emit_within(block, "output_text.done", text=block.text, logprobs=[])
        elif self._tool(block).custom:
            self._emit_within(block, "custom_tool_call_input.delta", delta=item["input"])
            self._emit_within(block, "custom_tool_call_input.done", input=item["input"])
        else:
            self._emit_within(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        if block.kind != "call":
            self._emit_within(block, "content_part.done", part=item["content"][0])
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._closed[block.kind] += 1

    def _on_end(self) -> Json:
        prompt, cached, output = self._tokens
        reasoning = (self._usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + output,
        }
        reason = _INCOMPLETE.get(self._choice["finish_reason"])
        status = "incomplete" if reason else "completed"
        response = self._response(status) | {"usage": usage, "incomplete_details": reason and {"reason": reason}}
        self._emit(f"response.{status}", response=response)
        return response

    def _on_error(self, error: ApiError) -> None:
        """The SDKs raise on an event that holds `error`. Codex reads only `response.failed`, and only text codes."""
        self._begin()
        detail = error.event["error"] | {"code": str(error.code or error.status)}
        self._emit("error", code=detail["code"], message=detail["message"], param=None, error=detail)
        # Codex retries any code that it does not know.
        known = error.code in (CONTEXT_EXCEEDED, "rate_limit_exceeded")
        code = error.code if known else "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"code": code, "message": detail["message"]}
        self._emit("response.failed", response=self._response("failed") | {"error": failure})

    def _emit_within(self, block: Block, kind: str, **fields: object) -> None:
        place = {} if block.kind == "call" else {"content_index": 0}
        self._emit(f"response.{kind}", item_id=self._item_id(block), output_index=len(self._output), **place, **fields)

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created_at, "status": status}
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return head | unset | self._echo | {"store": self.stores_history, "output": list(self._output)}

    def _tool(self, call: Block) -> Declared:
        return self._declared.get(call.name) or Declared(call.name)

    def _item_id(self, block: Block) -> str:
        return item_id(self._id, block.kind, self._closed[block.kind])

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        text = block.text
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tool(block)
        item |= given(call_id=block.call_id, name=tool.name, namespace=tool.namespace)
        if not tool.custom:
            return item | {"type": "function_call", "arguments": text}
        return item | {"type": "custom_tool_call", "input": _custom_input(block) or ""}


def _as_items(given_input: object) -> object:
    return [{"role": "user", "content": given_input}] if isinstance(given_input, str) else given_input or []


def _custom_input(call: Block) -> object:
    return (parsed_arguments(call.text) or {}).get(CUSTOM_INPUT)
