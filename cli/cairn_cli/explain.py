"""`cairn explain`: a request's record, in two or three sentences."""

import asyncio
import os
from urllib.parse import quote

import click
import msgspec

from cairn_store.requests import Cause, Detail, RequestRecord
from cairn_worker.client import FAILURES, Client, ServerError, new_session

_TIMEOUT_S = 30
_KEY_VARIABLE = "CAIRN_API_KEY"
_CLIENT_LEFT = 499

_REFUSED = "{worker} refused it, and the response's error says why, such as a prompt that is too long for the context."
_BROKEN = "It got no token from {worker}, so look at the response's error and at that worker's log."

_CAUSES: dict[Cause, str] = {
    "first-turn": "It was a first turn, so no more than a system prompt that others use could be reused.",
    "unknown": "Its history is unknown: it was held elsewhere, rewritten throughout, or idle past checkpoints.ttl. "
    "Have the client send a session header, or raise checkpoints.ttl.",
    "settings-changed": "Its template settings changed since the turn before. "
    "Keep chat_template_kwargs and reasoning_effort the same through a conversation.",
    "tools-changed": "Its tools changed since the turn before, and they stand at the head of the prompt. "
    "Declare them all from the first turn, and keep their text the same.",
    "system-changed": "Its system prompt changed at {message}, so all that follows was computed again. "
    "Move what varies, such as a date, to the newest user message.",
    "history-edited": "Its history was edited at {message}, so it resumed from the last checkpoint before that. "
    "Have the client append to the history, or prune seldom and in large steps.",
    "worker-lost": "Its conversation's worker, {previous}, was lost or restarted, with the checkpoints. "
    "That costs one turn; if it recurs, look at why workers stop.",
    "evicted": "Its conversation's checkpoint had been evicted from {worker}, unless the prompt changed in a way "
    "that the router cannot see, such as a date that the template adds. "
    "Raise checkpoints.capacityPerWorker (on a stock server, its slots or cache), or add decode workers.",
    "moved": "Its conversation moved from {previous}, which was busy or going, to {worker}. "
    "If that recurs outside rollouts, add decode workers.",
    "reasoning-stripped": "The reasoning of {message} was stripped, so the prompt changed there, ",
    "hit": "It was a cache hit, so there is nothing to change in the conversation.",
}
_DETAILS: dict[Detail, str] = {
    "dropped-by-client": "because the client dropped it and it could not be restored. "
    "Turn reasoning.restore on, or have the client send reasoning back.",
    "ahead-off": "and prefill ahead is off. Turn checkpoints.prefillAhead on.",
    "ahead-unsupported": "and this engine cannot prefill ahead. If the model allows, preserve its reasoning.",
    "ahead-skipped": "and the turn before looked like a one-off request, which gets no prefill ahead. "
    "Have the client send a session header.",
    "ahead-late": "and the turn came before prefill ahead had finished. "
    "Add prefill or decode workers, or set reasoning.history to preserve.",
}
_PHASES = {
    "routing": "in the router",
    "queue": "waiting at the worker",
    "transfer": "moving checkpoints",
    "prefill": "on the prompt",
}


def explain_request(url: str, request_id: str) -> str:
    try:
        return in_words(asyncio.run(_fetch(url, request_id.strip())))
    except ServerError as error:
        advice = f" Put the key in {_KEY_VARIABLE}." if error.status == 401 else ""
        raise click.ClickException(error.message + advice) from error
    except FAILURES as error:
        raise click.ClickException(f"Cannot read the record from {url}: {error or 'no answer'}") from error


def in_words(record: RequestRecord) -> str:
    if record.cause is None:
        return f"{_outcome(record)} It reached no worker, so check that its model has a ready one."
    # A client that leaves may have tired of waiting, so there the cause still matters.
    if record.status not in (200, _CLIENT_LEFT) and record.seconds.first_token is None:
        return f"{_outcome(record)} {(_REFUSED if record.status < 500 else _BROKEN).format(worker=record.worker)}"
    change = record.changed_message
    cause = _CAUSES[record.cause] + (_DETAILS[record.detail] if record.detail else "")
    message = change and f"messages[{change.index}] ({change.role})"
    previous = record.previous_worker or "its worker"
    return f"{_outcome(record)} {cause.format(message=message, worker=record.worker, previous=previous)}"


def _outcome(record: RequestRecord) -> str:
    seconds = record.seconds
    if record.status != 200:
        ending = "was left by its client" if record.status == _CLIENT_LEFT else f"failed with status {record.status}"
        return f"{record.id} {ending} after {seconds.total:.2f} s."
    if record.waited_tokens is None:
        tokens = "ran on an engine that does not count cached tokens"
    else:
        tokens = f"waited for {record.waited_tokens:,} of its {record.prompt_tokens:,} prompt tokens"
    if seconds.first_token is None:
        return f"{record.id} {tokens}, and took {seconds.total:.2f} s in all."
    longest = max(_PHASES, key=lambda phase: getattr(seconds, phase) or 0)
    spent = f"{getattr(seconds, longest):.2f} s of that {_PHASES[longest]}"
    return f"{record.id} {tokens}, and its first token took {seconds.first_token:.2f} s, {spent}."


async def _fetch(url: str, request_id: str) -> RequestRecord:
    async with new_session() as session, asyncio.timeout(_TIMEOUT_S):
        router = Client(session, url, os.environ.get(_KEY_VARIABLE, "").strip())
        document = await router.read(f"/admin/requests/{quote(request_id, safe='')}")
    return msgspec.json.decode(document, type=RequestRecord)
