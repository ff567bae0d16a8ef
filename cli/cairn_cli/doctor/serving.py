"""How a running model does: its workers, the check, a short benchmark and a timed transfer."""

import asyncio
import os
import random
import re
from collections.abc import Callable
from dataclasses import replace

import msgspec

from cairn_bench.agent import run_agents
from cairn_bench.check import findings
from cairn_bench.check.model import ModelUnderCheck, Refused, user
from cairn_bench.check.run import NoVerdict, run_check
from cairn_bench.endpoint import BenchError, Endpoint
from cairn_bench.report import summarise, table
from cairn_bench.workload import Workload
from cairn_cli.doctor.report import Finding, Outcome
from cairn_engines.client import CONTEXT_EXCEEDED, FAILURES, Client, ServerError, new_session
from cairn_engines.models import listed_models
from cairn_engines.wire import CHAT_PATH
from cairn_store.requests import RequestRecord

KEY_VARIABLE = "CAIRN_API_KEY"
_TIMEOUT_S = 600
_TRANSFER_TOKENS = 8000
_RECORD_POLLS, _POLL_S = 50, 0.1
# It fits in 2,048 tokens, and needs no tool parser.
_SHORT = Workload(
    conversations=2, system_tokens=500, turns=2, steps=2, result_tokens=150, declare_tools=False, max_tokens=32
)
_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed", "weak": "warning", "unjudged": "unknown"}
# The check quotes replies, and a faulty engine may have put another request's text in one.
_QUOTED = re.compile(r"""(?<= )(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class _Worker(msgspec.Struct):
    model: str
    role: str
    ready: bool
    note: str = ""


async def try_model(url: str, model: str | None, token_limit: int, add: Callable[[Finding], None]) -> str | None:
    """Returns the model's name, or None if the endpoint does not serve it."""
    async with new_session() as session:
        client = Client(session, url, os.environ.get(KEY_VARIABLE, "").strip())
        try:
            async with asyncio.timeout(30):
                names = [listed.id for listed in await listed_models(client)]
        except FAILURES as error:
            add(Finding("endpoint", "failed", f"Its models cannot be listed: {_cause(error)}"))
            return None
        model = model or names[0]
        if model not in names:
            add(Finding("endpoint", "failed", f"It does not serve {model}, but: {', '.join(names)}."))
            return None
        add(await _workers(client, model))
        try:
            await run_check(url, model, None, token_limit, lambda found: add(from_check(found)))
        except NoVerdict as error:
            add(Finding("check", "failed", _QUOTED.sub("[text]", str(error))))
        for topic, step in (("benchmark", _benchmark), ("transfer", _transfer)):
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    add(await step(Endpoint(client, model), token_limit))
            except (*FAILURES, BenchError, Refused) as error:
                too_long = isinstance(error, ServerError | Refused) and error.code == CONTEXT_EXCEEDED
                add(Finding(topic, "unknown" if too_long else "failed", _cause(error)))
        return model


def from_check(found: findings.Finding) -> Finding:
    return Finding(f"check {found.probe}", _OUTCOMES[found.outcome], _QUOTED.sub("[text]", found.detail))


def judge_transfer(record: RequestRecord) -> Finding:
    transfer_s, prefill_s = record.seconds.transfer, record.seconds.prefill
    if not (record.transferred_tokens and transfer_s is not None and prefill_s):
        return Finding("transfer", "unknown", "A prefill worker took the turn, but the engine timed no transfer.")
    detail = f"{record.transferred_tokens:,} tokens moved in {transfer_s:.3f} s, and took {prefill_s:.3f} s to compute."
    if transfer_s > prefill_s:
        return Finding("transfer", "warning", f"{detail} Give the workers RDMA, or remove the prefill pool.")
    return Finding("transfer", "passed", detail)


async def _workers(client: Client, model: str) -> Finding:
    try:
        async with asyncio.timeout(30):
            listed = msgspec.json.decode(await client.read("/admin/workers"), type=list[_Worker])
    except FAILURES as error:
        return Finding("workers", "unknown", f"Only Cairn lists those of {model}, for its admin key: {_cause(error)}")
    if not (its := [worker for worker in listed if worker.model == model]):
        return Finding("workers", "unknown", f"None is listed under {model}, which may be an alias.")
    ready, notes = sum(worker.ready for worker in its), sorted({worker.note for worker in its} - {""})
    detail = f"{model} has {len(its)}, with {ready} ready. {' '.join(notes)}"
    return Finding("workers", "warning" if notes or ready < len(its) else "passed", detail)


async def _benchmark(endpoint: Endpoint, token_limit: int) -> Finding:
    summary = summarise(await run_agents(endpoint, replace(_SHORT, seed=random.getrandbits(32))))
    shape = f"{_SHORT.conversations} agents, with {_SHORT.turns} turns of {_SHORT.steps} steps each."
    return Finding("benchmark", "note", shape, table({endpoint.model: summary}))


async def _transfer(endpoint: Endpoint, token_limit: int) -> Finding:
    target, tokens = ModelUnderCheck(endpoint.client, endpoint.model), min(_TRANSFER_TOKENS, token_limit)
    while True:
        # New text, which no cache holds. With x-cairn-cold, the turn would not go through a prefill worker.
        text = Workload(seed=random.getrandbits(32)).text("transfer", tokens)
        try:
            _, headers = await target.post(CHAT_PATH, {"messages": [user(text)], "max_tokens": 1}, {})
            break
        except Refused as refusal:
            if refusal.code != CONTEXT_EXCEEDED or (tokens := tokens * 3 // 4) < 100:
                raise
    if "x-cairn-prefill-worker" not in headers:
        return Finding("transfer", "unknown", f"No prefill worker took a turn of about {tokens:,} tokens.")
    for _ in range(_RECORD_POLLS):  # A record is written after its response.
        try:
            record = await endpoint.client.read(f"/admin/requests/{headers['x-request-id']}")
            return judge_transfer(msgspec.json.decode(record, type=RequestRecord))
        except ServerError as error:
            if error.code != "request_not_found":
                raise
        await asyncio.sleep(_POLL_S)
    return Finding("transfer", "unknown", "The turn left no record.")


def _cause(error: Exception) -> str:
    cause = _QUOTED.sub("[text]", str(error)).rstrip(".") or "no answer in time"
    is_refused = isinstance(error, ServerError) and error.status == 401
    return f"{cause}." + f" The key is read from {KEY_VARIABLE}." * is_refused
