"""`make bench`: Cairn beside vllm-router and smg, on the standard workload, in one run.

Every measurement gets new engines, and the contestants take turns, so that a noisy minute hits them all.
"""

import argparse
import asyncio
import dataclasses
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import cycle

from cairn_bench.agent import Run, run_agents
from cairn_bench.endpoint import Endpoint
from cairn_bench.report import summarise, table
from cairn_bench.workload import Workload
from cairn_cli.processes import free_ports
from cairn_engines.client import Client, new_session
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import cairn_route, cairn_up, eventually, manifest, service, stock_servers
from tests.rigs.smollm2 import smollm2_gguf

PAUSE_S = 6
NO_ROUTER = "no router"
CASES = {
    "stripped": {},
    "eight-steps": {"steps": 8},
    "preserved": {"extra_body": {"chat_template_kwargs": {"preserve_thinking": True}}},
    # A real model, whose prefill outweighs rendering. It neither reasons nor calls tools.
    "smollm2": {"script": None, "turns": 1, "declare_tools": False, "max_tokens": 16},
}


@dataclasses.dataclass
class Target:
    url: str | None
    """With none, each conversation goes straight to one engine."""
    engines: list[str]
    engine_key: str = ""
    session_header: bool = False


class Sticky:
    """Stands in for an endpoint, and deals the sessions out to the engines."""

    def __init__(self, engines):
        endpoints = cycle([Endpoint(engine, "scripted") for engine in engines])
        self._of_session = defaultdict(lambda: next(endpoints))

    def chat(self, body, headers=None):
        return self._of_session[(headers or {}).get("x-session-id")].chat(body)


@contextmanager
def peer_router(launcher, *flags):
    port, metrics_port = free_ports(2)
    common = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
    command = [*launcher, *common.split(), "--worker-startup-check-interval", "1", *flags]
    with service(command, port, environment={"HF_HUB_OFFLINE": "1"}) as router:
        router.wait_for("/readiness").wait_for("/v1/models")
        eventually(lambda: all(flag in router.output for flag in flags if flag.startswith("http")))
        yield router


@contextmanager
def peer(launcher, policy, gguf, session_header=False):
    with stock_servers(2, gguf=gguf) as servers:
        urls = [server.url for server in servers]
        with peer_router(launcher, "--policy", policy, "--worker-urls", *urls) as router:
            yield Target(router.url, urls, session_header=session_header)


@contextmanager
def direct(gguf):
    with stock_servers(2, gguf=gguf) as servers:
        yield Target(None, [server.url for server in servers], session_header=True)


@contextmanager
def route(gguf):
    with stock_servers(2, gguf=gguf) as servers, cairn_route(urls := [server.url for server in servers]) as router:
        yield Target(router.url, urls)


@contextmanager
def up(gguf, **spec):
    engine = {"type": "llamacpp", "args": ["--threads=1"]}
    with cairn_up(manifest(model={"source": f"file://{gguf}"}, engine=engine, **spec)) as deployment:
        yield Target(deployment.url, [worker["url"] for worker in deployment.workers()], deployment.worker_token)


async def run(target, workload):
    async with new_session() as session:
        engines = [Client(session, url, target.engine_key) for url in target.engines]
        endpoint = Endpoint(Client(session, target.url, ""), "scripted") if target.url else Sticky(engines)
        return await run_agents(endpoint, dataclasses.replace(workload, session_header=target.session_header), engines)


def pooled(runs):
    """As if they had been one run, but for the time and the work, which are those of a mean run."""
    samples = [
        dataclasses.replace(sample, conversation=(number, sample.conversation))
        for number, one in enumerate(runs)
        for sample in one.samples
    ]
    work, all_done_s, repeated = (
        sum(getattr(one, name) for one in runs) for name in ("prefilled_tokens", "all_done_s", "repeated_tokens")
    )
    summary = summarise(Run(samples, runs[0].floors, work, all_done_s, repeated))
    return dataclasses.replace(summary, prefilled_tokens=work // len(runs), all_done_s=all_done_s / len(runs))


def against_best_peer(summaries):
    cairns = {name: one for name, one in summaries.items() if name.startswith("cairn")}
    peers = {name: one for name, one in summaries.items() if name not in (*cairns, NO_ROUTER)}
    best = min(peers, key=lambda name: peers[name].session_wait_s)
    yield f"Over those of the peer whose sessions wait least ({best}):\n"
    for name, one in cairns.items():
        wait, work = (
            one.session_wait_s / peers[best].session_wait_s,
            one.prefilled_tokens / peers[best].prefilled_tokens,
        )
        step = one.tool_steps.first_token_median_s / peers[best].tool_steps.first_token_median_s
        yield f"- {name}: session wait {wait:.2f}, tool step {step:.2f}, prefill work {work:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-router", required=True, metavar="PYTHON")
    parser.add_argument("--smg", required=True, metavar="PYTHON")
    parser.add_argument("--runs", type=int, default=1, help="of each contestant, pooled")
    parser.add_argument("--only", choices=CASES, help="run one case")
    arguments = parser.parse_args()
    vllm_router = [arguments.vllm_router, "-m", "vllm_router.launch_router"]
    contestants = {
        NO_ROUTER: direct,
        "vllm-router, cache-aware": partial(peer, vllm_router, "cache_aware"),
        "vllm-router, sticky by header": partial(peer, vllm_router, "consistent_hash", session_header=True),
        "smg, cache-aware": partial(peer, [arguments.smg, "-m", "smg.launch_router"], "cache_aware"),
        "cairn route": route,
        "cairn up": up,
        "cairn up, with a prefill worker": partial(up, prefill={"replicas": 1}),
    }
    for case in [arguments.only] if arguments.only else CASES:
        print(f"\n{case}:\n", flush=True)
        shape = {"script": scripted_model().script, "pause_s": PAUSE_S} | CASES[case]
        gguf = scripted_model().path if shape["script"] else smollm2_gguf()
        runs = {name: [] for name in contestants}
        for seed in range(arguments.runs):
            for name, start in contestants.items():
                with start(gguf) as target:
                    runs[name].append(asyncio.run(run(target, Workload(seed=seed, **shape))))
        summaries = {name: pooled(its_runs) for name, its_runs in runs.items()}
        print(table(summaries), "", *against_best_peer(summaries), sep="\n", flush=True)


if __name__ == "__main__":
    main()
