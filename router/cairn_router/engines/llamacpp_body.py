"""A request as llama.cpp needs it spelled, whether the server is stock or inside Cairn's worker."""

from cairn_prompt import Json
from cairn_router.engines.openai import streamed


def for_generating(body: Json) -> Json:
    # While other slots are busy, the server notices that a client has left only if it streams to that client.
    # Its streams skip the log-probabilities of tokens that add no text, though, and refuse them beside tools.
    whole = not body.get("stream") and (body.get("logprobs") or body.get("n_probs"))
    return body if whole else streamed(body)
