"""`cairn bench`."""

import asyncio
import dataclasses
import json
import os
import random
from collections.abc import Callable, Sequence
from typing import Any

import click
import msgspec

from cairn_bench.agent import run_agents
from cairn_bench.endpoint import BenchError, Endpoint
from cairn_bench.report import Summary, summarise, table
from cairn_bench.workload import Branch, Workload
from cairn_cli.bench_trace import autoscaling, placement, trace
from cairn_cli.options import ServerUrl
from cairn_engines.client import FAILURES, Client, new_session
from cairn_engines.models import listed_models
from cairn_engines.wire import TOKEN_VARIABLE

_STANDARD = Workload()
_SECONDS = click.FloatRange(min=0)
_COUNT = click.IntRange(min=1)
_PYTHON = click.Path(exists=True, dir_okay=False, executable=True)


def _json(shape: Any) -> Callable[[str], Any]:
    return lambda text: msgspec.json.decode(text, type=shape)


@click.group()
def bench() -> None:
    """Measure any OpenAI endpoint, the router, or its placement."""


bench.add_command(trace)
bench.add_command(autoscaling)
bench.add_command(placement)


@bench.command(context_settings={"show_default": True})
@click.option("--vllm-router", metavar="PYTHON", type=_PYTHON, help="The Python of an environment that has this peer.")
@click.option("--smg", metavar="PYTHON", type=_PYTHON, help="Likewise.")
@click.option("--baseline", metavar="PYTHON", type=_PYTHON, help="The Python of another Cairn, to measure beside this.")
@click.option("--rounds", default=7, type=_COUNT, help="Of each kind of request, for each router.")
@click.option("--streams", default=2000, type=_COUNT, help="How many are open when memory is read.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure, as JSON.")
def router(
    vllm_router: str | None, smg: str | None, baseline: str | None, rounds: int, streams: int, as_json: bool
) -> None:
    """Measure the router's own CPU, latency and memory, beside its peers', over mock workers."""
    from cairn_bench.router import report
    from cairn_cli.bench_router import run_router_bench

    peers = {name: python for name, python in {"vllm-router": vllm_router, "smg": smg}.items() if python}
    found = run_router_bench(peers, baseline, rounds, streams)
    click.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else report.table(found))


@bench.command(context_settings={"show_default": True})
@click.option("--url", default="http://127.0.0.1:8000", type=ServerUrl(), help="Its key is read from CAIRN_API_KEY.")
@click.option("--model", help="[default: the first that the endpoint lists]")
@click.option("--conversations", default=_STANDARD.conversations, type=_COUNT)
@click.option("--system-tokens", default=_STANDARD.system_tokens, type=_COUNT, help="The shared system prompt.")
@click.option("--turns", default=_STANDARD.turns, type=_COUNT, help="User turns in a conversation.")
@click.option("--user-tokens", default=_STANDARD.user_tokens, type=_COUNT)
@click.option("--task-tokens", type=_COUNT, help="The first user message.  [default: as --user-tokens]")
@click.option("--steps", default=_STANDARD.steps, type=click.IntRange(min=0), help="Tool steps in a turn.")
@click.option("--result-tokens", default=_STANDARD.result_tokens, type=_COUNT)
@click.option("--tool-time", "tool_s", default=_STANDARD.tool_s, type=_SECONDS, nargs=2, help="Seconds: least, most.")
@click.option("--declare-tools/--no-tools", default=True, help="With --no-tools, results are sent as user messages.")
@click.option("--stagger", "stagger_s", default=_STANDARD.stagger_s, type=_SECONDS, help="Seconds between starts.")
@click.option("--pause", "pause_s", default=_STANDARD.pause_s, type=_SECONDS, help="Seconds to read.")
@click.option("--max-tokens", default=_STANDARD.max_tokens, type=_COUNT, help="The longest reply.")
@click.option("--session-header", is_flag=True, help="Send x-session-id.")
@click.option("--script", metavar="JSON", type=_json(dict[Branch, int]), help="The scripted model's branch tokens.")
@click.option("--drift", is_flag=True, help="With --script: answers that tokenise differently as history.")
@click.option("--extra-body", metavar="JSON", default="{}", type=_json(dict[str, Any]), help="Added to each request.")
@click.option("--seed", type=int, help="[default: random, so that no run finds another's cache]")
@click.option("--engine", "engines", multiple=True, type=ServerUrl(), help="Count this engine's work. Repeat it.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure, as JSON.")
def agent(url: str, model: str | None, seed: int | None, engines: Sequence[str], as_json: bool, **shape: Any) -> None:
    """Run coding agents' conversations, and report what their turns waited for."""
    workload = Workload(seed=random.getrandbits(32) if seed is None else seed, **shape)
    if workload.drift and not workload.script:
        raise click.UsageError("--drift needs --script.")
    try:
        summary = asyncio.run(measure(url, model, workload, engines, os.environ.get(TOKEN_VARIABLE, "")))
    except (*FAILURES, BenchError) as error:
        raise click.ClickException(f"The run against {url} failed: {error}") from error
    click.echo(json.dumps(dataclasses.asdict(summary), indent=2) if as_json else table({url: summary}))


async def measure(url: str, model: str | None, workload: Workload, engines: Sequence[str], engine_key: str) -> Summary:
    async with new_session() as session:
        client = Client(session, url, os.environ.get("CAIRN_API_KEY", ""))
        endpoint = Endpoint(client, model or (await listed_models(client))[0].id)
        return summarise(await run_agents(endpoint, workload, [Client(session, url, engine_key) for url in engines]))
