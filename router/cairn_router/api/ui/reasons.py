"""Why a request waited or failed, in the words that the dashboard and `cairn explain` share."""

from dataclasses import dataclass

from cairn_store.requests import CLIENT_LEFT, RequestRecord

LONG_QUEUE_S = 1
"""A worker's own overhead counts as queueing too, so less than this is no sign that it is full."""
_MANY_TOKENS = 500
"""Fewer take so little time that a miss is still the thing to tell."""


@dataclass(frozen=True)
class Reason:
    label: str
    sentence: str
    """The sentence may name the record's {message}, {worker} and {previous} worker."""
    advice: str = ""


def reason_of(record: RequestRecord) -> str:
    """A key of REASONS. The page's `reasonOf` must agree."""
    if record.cause is None:
        return "left-waiting" if record.status == CLIENT_LEFT else "no-worker"
    # A client that leaves may have tired of waiting, so there the cause still matters.
    if record.status not in (200, CLIENT_LEFT) and record.seconds.first_token is None:
        return "refused" if record.status < 500 else "worker-failed"
    return "new-tokens" if _waited_for_new_tokens(record) else record.detail or record.cause


def _waited_for_new_tokens(record: RequestRecord) -> bool:
    """It missed the cache, but that cost less than the tokens that no cache could have had."""
    waited, new, seconds = record.waited_tokens, record.floor_tokens, record.seconds
    if record.cause in ("hit", "first-turn") or not (waited and new and new >= _MANY_TOKENS):
        return False
    share = min(1, new / waited)
    return share > 0.5 and (seconds.transfer or 0) <= (seconds.prefill or 0) * (2 * share - 1)


_STRIPPED = "The reasoning of {message} was stripped, so the prompt changed there, "

REASONS = {
    "hit": Reason("Cache hit", "It was a cache hit, so there is nothing to change in the conversation."),
    "first-turn": Reason(
        "First turn", "It was a first turn, so no more than a system prompt that others use could be reused."
    ),
    "unknown": Reason(
        "Unknown history",
        "Its history is unknown: it was held elsewhere, rewritten throughout, or idle past checkpoints.ttl.",
        "Have the client send a session header, or raise checkpoints.ttl.",
    ),
    "settings-changed": Reason(
        "Settings changed",
        "Its template settings changed since the turn before.",
        "Keep chat_template_kwargs and reasoning_effort the same through a conversation.",
    ),
    "tools-changed": Reason(
        "Tools changed",
        "Its tools changed since the turn before, and they stand at the head of the prompt.",
        "Declare all tools from the first turn, and keep their text the same.",
    ),
    "system-changed": Reason(
        "New system prompt",
        "Its system prompt changed at {message}, so all that follows was computed again.",
        "Move what varies, such as a date, to the newest user message.",
    ),
    "history-edited": Reason(
        "History edited",
        "Its history was edited at {message}, so it resumed from the last checkpoint before that.",
        "Have the client append to the history, or prune seldom and in large steps.",
    ),
    "worker-lost": Reason(
        "Worker lost",
        "Its conversation's worker, {previous}, was lost or restarted, with the checkpoints.",
        "That costs one turn; if it recurs, look at why workers stop.",
    ),
    "evicted": Reason(
        "Checkpoint evicted",
        "Its conversation's checkpoint had been evicted from its worker, unless the prompt changed in a way "
        "that the router cannot see, such as a date that the template adds.",
        "Raise checkpoints.capacityPerWorker (on a stock server, its slots or cache), or add decode workers.",
    ),
    "moved": Reason(
        "Changed worker",
        "Its conversation moved from {previous}, which was busy or going, to {worker}.",
        "If that recurs outside rollouts, add decode workers.",
    ),
    "reasoning-stripped": Reason("Reasoning stripped", _STRIPPED + "and its prefix was not computed ahead."),
    "dropped-by-client": Reason(
        "Reasoning dropped",
        _STRIPPED + "because the client dropped it and it could not be restored.",
        "Turn reasoning.restore on, or have the client send reasoning back.",
    ),
    "ahead-off": Reason(
        "Prefill ahead off", _STRIPPED + "and prefill ahead is off.", "Turn checkpoints.prefillAhead on."
    ),
    "ahead-unsupported": Reason(
        "Cannot prefill ahead",
        _STRIPPED + "and this engine cannot prefill ahead.",
        "If the model allows, preserve its reasoning.",
    ),
    "ahead-skipped": Reason(
        "Prefill ahead skipped",
        _STRIPPED + "and the turn before got no prefill ahead, since few of this caller's first turns get a second.",
        "Have the client send a session header.",
    ),
    "ahead-late": Reason(
        "Prefill ahead late",
        _STRIPPED + "and the turn came before prefill ahead had finished.",
        "Add prefill or decode workers, or set reasoning.history to preserve.",
    ),
    "reply-recomputed": Reason(
        "Reply recomputed",
        "The reply before it was computed again, because the template writes it otherwise as history or the engine "
        "keeps no state after a reply, and prefill ahead had not done that yet.",
        "Check that checkpoints.prefillAhead is on; if it is, add prefill or decode workers.",
    ),
    "new-tokens": Reason(
        "Mostly new tokens",
        "Most of its time on the prompt went to its own new tokens, which no cache could have had.",
        "If that is too long, have the client send less at once, as by cutting tools' output.",
    ),
    "refused": Reason(
        "Engine refused it",
        "{worker} refused it.",
        "The response's error says why, such as a prompt that is too long for the context.",
    ),
    "worker-failed": Reason(
        "Worker failed", "It got no token from {worker}.", "Look at the response's error and at the worker's log."
    ),
    "no-worker": Reason("No worker", "It reached no worker.", "Check that the model has a ready one."),
    "left-waiting": Reason(
        "Left while waiting",
        "It was still in the router, where requests queue while their worker is full.",
        "If that recurs, add decode workers, or raise the client's timeout.",
    ),
    # `reason_of` never gives these two: time spent waiting is shown beside a request's own reason.
    "room": Reason(
        "Waited for room",
        "Most of its wait was for room in a full KV cache.",
        "Add decode workers, or give them more cache, as with checkpoints.capacityPerWorker.",
    ),
    "queue": Reason(
        "Queued",
        "Most of its wait was in the queue for {worker}.",
        "Add decode workers, or lower limits.concurrentRequests of the teams that fill them.",
    ),
}
