"""`cairn explain`: why one request waited, or the slowest turns and their causes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote, urlencode

import click
from pydantic import TypeAdapter, ValidationError

from cairn_cli.admin_client import read_admin
from cairn_cli.table import table
from cairn_crds.quantities import Duration, to_seconds
from cairn_router.api.ui.reasons import LONG_QUEUE_S, REASONS, reason_of
from cairn_store.requests import CLIENT_LEFT, MAX_LISTED, RequestRecord

_PHASES = {
    "routing": "in the router",
    "room": "waiting for room in a full KV cache",
    "queue": "in the queue for its worker",
    "transfer": "moving checkpoints",
    "prefill": "on the prompt",
}
_LIMIT_ADVICE = {
    "uncachedInputTokensPerMinute": "look for the cache misses that use it up, with `cairn explain --team {team}`",
    "concurrentRequests": "have its clients send fewer requests at once",
    "tokensPerMonth": "wait for the next month. `cairn usage --team {team}` shows where the tokens went",
}
_SHOWN = 10
_MAX_SINCE_S = 10**9


def explain_request(url: str, request_id: str) -> str:
    if not request_id.strip():
        raise click.UsageError("REQUEST_ID is empty. Give a response's x-request-id, or none for the slowest turns.")
    return describe_request(read_admin(url, f"requests/{quote(request_id.strip(), safe='')}", RequestRecord, "records"))


def describe_request(record: RequestRecord) -> str:
    if record.limit:
        return _refusal(record, record.limit)
    name, change = reason_of(record), record.changed_message
    reason = REASONS[name]
    lesser = f" The smaller part was a cache miss ({record.detail or record.cause})." if name == "new-tokens" else ""
    cause = (reason.sentence + lesser).format(
        message=change and f"messages[{change.index}] ({change.role})",
        worker=record.home_worker or record.worker,
        previous=record.previous_worker or "its worker",
    )
    return " ".join(filter(None, (_outcome(record), cause, reason.advice, _loss(record))))


def _loss(record: RequestRecord) -> str:
    if not record.lost_messages:
        return ""
    return (
        f"The model did not see the reasoning of {record.lost_messages} of its earlier replies: the client dropped it, "
        "and Redis did not have it. If they were Cairn's own, look for a restart of Redis, or give it more memory."
    )


def _refusal(record: RequestRecord, limit: str) -> str:
    refused = f"{record.id} was refused with status {record.status}, because"
    if limit == "queue":
        return (
            f"{refused} the workers of {record.model} were full, and so was the team {record.team}'s queue for one. "
            "Add decode workers, or have the team's clients send fewer requests at once."
        )
    if limit == "bodies":
        return f"{refused} the team {record.team} had too many large requests under way. Send fewer at once."
    otherwise = _LIMIT_ADVICE.get(limit, "have its clients wait as Retry-After says").format(team=record.team)
    return (
        f"{refused} the team {record.team} had reached its limit {limit}. "
        f"Raise limits.{limit} in the Team, or {otherwise}."
    )


def _outcome(record: RequestRecord) -> str:
    seconds = record.seconds
    if record.status != 200:
        ending = "was left by its client" if record.status == CLIENT_LEFT else f"failed with status {record.status}"
        waits = _long_waits(record)
        queued = f", {_spent(record, max(waits, key=waits.__getitem__))}" if waits else ""
        return f"{record.id} {ending} after {seconds.total:.2f} s{queued}."
    if record.waited_tokens is None:
        tokens = "ran on an engine that does not count cached tokens"
    else:
        tokens = f"waited for {record.waited_tokens:,} of its {record.prompt_tokens:,} prompt tokens"
    if seconds.first_token is None:
        return f"{record.id} {tokens}, and took {seconds.total:.2f} s in all."
    longest = max(_PHASES, key=lambda phase: getattr(seconds, phase) or 0)
    return f"{record.id} {tokens}, and its first token took {seconds.first_token:.2f} s, {_spent(record, longest)}."


def _spent(record: RequestRecord, phase: str) -> str:
    seconds = getattr(record.seconds, phase) or 0
    spent = f"{seconds:.2f} s of that {_PHASES[phase]}"
    if phase in _long_waits(record):
        advice = REASONS[phase].advice
        return f"{spent}: if that recurs, {advice[0].lower()}{advice[1:-1]}"
    return spent


def _long_waits(record: RequestRecord) -> dict[str, float]:
    waits = {"room": record.seconds.room, "queue": record.seconds.queue}
    return {phase: seconds for phase, seconds in waits.items() if seconds and seconds >= LONG_QUEUE_S}


@dataclass
class _Cost:
    turns: int = 0
    seconds: float = 0
    repeated_tokens: int = 0


def explain_slowest(url: str, team: str | None, since: str) -> str:
    try:
        since_s = min(to_seconds(TypeAdapter(Duration).validate_python(since)), _MAX_SINCE_S)
    except ValidationError as error:
        raise click.BadParameter(error.errors()[0]["msg"], param_hint="--since") from error
    query = {"since": since_s, "order": "slowest", "limit": MAX_LISTED} | ({} if team is None else {"team": team})
    records = read_admin(url, f"requests?{urlencode(query)}", list[RequestRecord], "records")
    return listing(records, f"{f'of {team} ' if team else ''}in the last {since}")


def listing(slowest_first: Sequence[RequestRecord], scope: str) -> str:
    count, shown = len(slowest_first), slowest_first[:_SHOWN]
    if not count:
        return f"There are no turns {scope}. A record is kept for checkpoints.ttl, and a 429 is not listed."
    turns = f"the newest {count:,} turns" if count == MAX_LISTED else f"{count:,} turn{'s' * (count > 1)}"
    return (
        f"The slowest of {turns} {scope}, by time to first token:\n\n{_turns(shown)}\n\n"
        f"What the waiting went to, over {turns}:\n\n{_causes(slowest_first)}\n\n"
        "`cairn explain REQUEST` says more about one."
    )


def _turns(records: Sequence[RequestRecord]) -> str:
    rows = [("REQUEST", "TIME", "TEAM", "MODEL", "FIRST TOKEN", "QUEUED", "WAITED", "PROMPT", "CAUSE")]
    for record in records:
        seconds, change = record.seconds, record.changed_message
        cause = reason_of(record) + (f" at messages[{change.index}]" if change else "")
        if record.status != 200:
            cause += f" (status {record.status} after {_seconds(seconds.total)})"
        who = (record.id, f"{datetime.fromtimestamp(record.time):%H:%M:%S}", record.team, record.model)
        tokens = (_count(record.waited_tokens), _count(record.prompt_tokens))
        queued_s = seconds.room + (seconds.queue or 0) if seconds.room else seconds.queue
        rows.append((*who, _seconds(seconds.first_token), _seconds(queued_s), *tokens, cause))
    return table(rows, numeric=range(4, 8))


def _causes(records: Sequence[RequestRecord]) -> str:
    """Each kind of waiting has a row of its own, because a turn's cache miss does not cause it."""
    costs: defaultdict[str, _Cost] = defaultdict(_Cost)
    for record in records:
        seconds, cost, waits = record.seconds, costs[reason_of(record)], _long_waits(record)
        cost.turns += 1
        cost.seconds += max(0, (seconds.first_token or seconds.total or 0) - sum(waits.values()))
        if record.waited_tokens and record.floor_tokens:
            cost.repeated_tokens += max(0, record.waited_tokens - record.floor_tokens)
        for phase, waited_s in waits.items():
            costs[phase].turns += 1
            costs[phase].seconds += waited_s
    total_s = sum(cost.seconds for cost in costs.values()) or 1
    rows = [("CAUSE", "TURNS", "TIME", "SHARE", "RECOMPUTED", "TO CHANGE")]
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].seconds):
        spent = (_count(cost.turns), _seconds(cost.seconds), f"{cost.seconds / total_s:.0%}")
        rows.append((name, *spent, _count(cost.repeated_tokens or None), REASONS[name].advice or "-"))
    return table(rows, numeric=range(1, 5))


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def _count(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"
