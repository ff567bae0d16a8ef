"""A request as llama.cpp needs it spelled, whether the server is stock or inside Cairn's worker."""

from itertools import takewhile

from cairn_prompt import Json
from cairn_prompt.canonical import content_parts, is_system
from cairn_router.engines.engine import Order
from cairn_router.engines.openai import streamed
from cairn_worker.wire import CHAT_PATH


def for_rendering(body: Json) -> Json:
    return body | {"messages": [_respelled(message) for message in _one_system_message(body["messages"])]}


def for_generating(order: Order) -> Json:
    body = for_rendering(order.body) if order.path == CHAT_PATH else order.body
    # While other slots are busy, the server notices that a client has left only if it streams to that client.
    # Its streams skip the log-probabilities of tokens that add no text, though, and refuse them beside tools.
    whole = not body.get("stream") and (body.get("logprobs") or body.get("n_probs"))
    return body if whole else streamed(body)


def _respelled(message: Json) -> Json:
    if message["role"] == "assistant" and message.get("reasoning") and not message.get("reasoning_content"):
        return message | {"reasoning_content": message["reasoning"]}
    return message


def _one_system_message(messages: list[Json]) -> list[Json]:
    """Many templates refuse a second system message, and some drop it."""
    leading = list(takewhile(is_system, messages))
    parts = [part for message in leading for part in content_parts(message)]
    if len(leading) < 2 or any(part["type"] != "text" for part in parts):
        return messages
    return [{"role": "system", "content": "\n\n".join(part["text"] for part in parts)}, *messages[len(leading) :]]
