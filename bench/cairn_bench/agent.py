"""The agent workload: tool loops, with a person who reads each answer and types a line."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal

from cairn_bench.endpoint import Endpoint, Exchange, prefilled_tokens
from cairn_bench.workload import READ_TOOL, Workload
from cairn_prompt import Json
from cairn_worker.client import Client

Kind = Literal["first", "user", "tool"]


@dataclass(frozen=True)
class Sample:
    conversation: int
    kind: Kind
    exchange: Exchange
    floor_tokens: int
    """The tokens that are new in the request: the new message and its template frame."""

    @property
    def waited_tokens(self) -> int | None:
        cached = self.exchange.cached_tokens
        return None if cached is None else self.exchange.prompt_tokens - cached


@dataclass(frozen=True)
class Run:
    samples: list[Sample]
    prefilled_tokens: int | None
    """By the engines' own counters, prefill ahead included."""


async def run_agents(endpoint: Endpoint, workload: Workload, engines: Sequence[Client] = ()) -> Run:
    user_floor = await measure_user_floor(endpoint, workload)
    before = await prefilled_tokens(engines)

    async def collect(number: int) -> list[Sample]:
        return [sample async for sample in converse(endpoint, workload, number, user_floor)]

    conversations = await asyncio.gather(*map(collect, range(workload.conversations)))
    samples = [sample for conversation in conversations for sample in conversation]
    if not engines:
        return Run(samples, None)
    # What is prefilled ahead after the last answers is never used, but it is work.
    await asyncio.sleep(workload.pause_s)
    return Run(samples, await prefilled_tokens(engines) - before)


async def converse(endpoint: Endpoint, workload: Workload, number: int, user_floor: int) -> AsyncIterator[Sample]:
    """One conversation, by a client that sends every reply back as it got it."""
    messages: list[Json] = [{"role": "system", "content": workload.text("system", workload.system_tokens)}]
    headers = {"x-session-id": f"bench-{workload.seed}-{number}"} if workload.session_header else {}

    async def ask(*, call: bool) -> Exchange:
        body = {"messages": messages, "tools": [READ_TOOL], "max_tokens": workload.max_tokens}
        exchange = await endpoint.chat(body | workload.steering(call=call) | workload.extra_body, headers)
        messages.append(exchange.message)
        return exchange

    for turn in range(workload.turns):
        await asyncio.sleep(workload.pause_s if turn else 0)
        messages.append({"role": "user", "content": workload.text(f"{number} {turn}", workload.user_tokens)})
        exchange = await ask(call=workload.steps > 0)
        yield Sample(number, "user" if turn else "first", exchange, user_floor if turn else exchange.prompt_tokens)
        for step in range(1, workload.steps + 1):
            calls = exchange.message.get("tool_calls")
            if not calls:
                break
            result = workload.text(f"{number} {turn} {step}", workload.result_tokens)
            messages.extend({"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls)
            seen_tokens = exchange.prompt_tokens + exchange.completion_tokens
            exchange = await ask(call=step < workload.steps)
            yield Sample(number, "tool", exchange, exchange.prompt_tokens - seen_tokens)


async def measure_user_floor(endpoint: Endpoint, workload: Workload) -> int:
    """How much longer a user message makes a prompt. A real turn cannot show it, since history may shrink."""
    opening = [{"role": "user", "content": "?"}]
    line = {"role": "user", "content": workload.text("floor", workload.user_tokens)}
    short, long = [
        (await endpoint.chat({"messages": messages, "max_tokens": 1})).prompt_tokens
        for messages in (opening, [*opening, {"role": "assistant", "content": ""}, line])
    ]
    return long - short
