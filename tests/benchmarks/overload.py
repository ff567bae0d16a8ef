"""`make bench-overload`: five times what a router or engine can carry, and a long run. Exits 1 if a target is missed.

Requests come at a fixed rate, whatever becomes of the earlier ones. Each is the one turn of a new conversation.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp
import msgspec
import uvloop

from cairn_bench.router.mock import MODEL
from cairn_bench.router.programs import mock_command
from cairn_bench.workload import Workload
from cairn_cli.processes import free_ports
from cairn_engines.wire import CHAT_PATH
from tests.rigs.services import cairn_route, service, stock_servers

TIMES, MIN_WORK, MAX_GROWTH = 5, 0.9, 1.05
MAX_CONNECTIONS = 2000
_numbers = itertools.count()


@dataclass
class Subject:
    router: object
    model: str
    words: int
    seconds: float
    at_once: tuple[int, ...]
    """Numbers of clients, of which the best gives its capacity."""

    def __post_init__(self):
        self.text = Workload().text("overload", self.words)

    async def ask(self, session):
        """Its status, when it ended, and how long it took."""
        messages, started_at = [{"role": "user", "content": f"{next(_numbers)} {self.text}"}], time.monotonic()
        body = msgspec.json.encode({"model": self.model, "messages": messages, "max_tokens": 8})
        try:
            async with session.post(self.router.url + CHAT_PATH, data=body) as response:
                status = (await response.read(), response.status)[1]
        except (aiohttp.ClientError, TimeoutError) as error:
            status = type(error).__name__
        return status, time.monotonic(), time.monotonic() - started_at

    @property
    def memory_mb(self):
        return self.router.process.memory_info().rss / 1e6


def new_session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=MAX_CONNECTIONS), headers={"content-type": "application/json"}
    )


def steady_rate(outcomes, started_at, seconds):
    """Whole replies a second, once queues have had a third of the time to fill."""
    ends = (at - started_at for status, at, _ in outcomes if status == 200)
    return sum(seconds / 3 <= end < seconds for end in ends) / (seconds * 2 / 3)


async def closed_loop(subject, clients, goes_on):
    outcomes = []

    async def client():
        while goes_on(outcomes):
            outcomes.append(await subject.ask(session))

    async with new_session() as session:
        await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


async def capacity(subject, clients):
    started_at, seconds = time.monotonic(), subject.seconds / 2
    outcomes = await closed_loop(subject, clients, lambda _: time.monotonic() < started_at + seconds)
    return steady_rate(outcomes, started_at, seconds)


async def overload(name, subject):
    peak = max([await capacity(subject, clients) for clients in subject.at_once])
    tasks, memory_mb, started_at = [], 0, time.monotonic()
    async with new_session() as session:
        while (elapsed_s := time.monotonic() - started_at) < subject.seconds:
            tasks += [
                asyncio.create_task(subject.ask(session)) for _ in range(int(elapsed_s * TIMES * peak) - len(tasks))
            ]
            memory_mb = max(memory_mb, subject.memory_mb)
            await asyncio.sleep(0.01)
        outcomes = await asyncio.gather(*tasks)
    rate, statuses = steady_rate(outcomes, started_at, subject.seconds), Counter(status for status, _, _ in outcomes)
    served_s, refused_s = (statistics.median([s for got, _, s in outcomes if got == one] or [0]) for one in (200, 429))
    print(
        f"{name}: {peak:.1f} replies a second at most, and {rate:.1f} under {TIMES} times that: {rate / peak:.2f}. "
        f"{dict(statuses)}. The median reply took {served_s:.2f} s, and 429 {refused_s:.3f} s. "
        f"The router took {memory_mb:.0f} MB at most."
    )
    return [f"{name} did {rate / peak:.2f} of its peak"] * (rate < MIN_WORK * peak) + [
        f"{name} gave {status}" for status in statuses.keys() - {200, 429}
    ]


async def long_run(subject, requests):
    print("| Requests | A second | Router's CPU for one | Its memory | Open files | Redis |\n" + "|---" * 6 + "|")
    process, redis, samples, statuses = subject.router.process, subject.router.redis(), [], Counter()
    for part in range(1, 11):
        started_at, cpu_s = time.monotonic(), sum(process.cpu_times()[:2])
        outcomes = await closed_loop(subject, 16, lambda outcomes: len(outcomes) < requests / 10)
        statuses.update(status for status, _, _ in outcomes)
        rate = len(outcomes) / (time.monotonic() - started_at)
        cpu_ms = 1000 * (sum(process.cpu_times()[:2]) - cpu_s) / len(outcomes)
        await asyncio.sleep(0.5)
        samples.append((subject.memory_mb, process.num_fds()))
        cells = f"{rate:.0f} | {cpu_ms:.2f} ms | {samples[-1][0]:.0f} MB | {samples[-1][1]}"
        print(f"| {part * requests // 10:,} | {cells} | {redis.info()['used_memory'] / 1e6:.0f} MB |", flush=True)
    growths = zip(("memory", "open files"), samples[4], samples[-1], strict=True)
    missed = [f"the router's {what} grew in the second half" for what, half, end in growths if end > MAX_GROWTH * half]
    return missed + [f"the long run gave {status}" for status in statuses.keys() - {200}]


@contextmanager
def on_a_mock():
    [port] = free_ports(1)
    with service(mock_command(port, "mock_vllm"), port) as mock, cairn_route([mock.wait_for("/metrics").url]) as router:
        yield Subject(router, MODEL, 450, 30, (16, 64))


@contextmanager
def on_llamacpp():
    with stock_servers(1) as [server], cairn_route([server.url]) as router:
        yield Subject(router, "scripted", 100, 45, (4, 16))


@contextmanager
def on_vllm():
    from tests.rigs.vllm.servers import route_over, vllm_servers

    with vllm_servers("hybrid", "decode") as servers, route_over(servers) as router:
        yield Subject(router, "scripted", 100, 45, (16, 64))


@contextmanager
def on_sglang():
    from tests.rigs.sglang.servers import route_over, servers_of, sglang_manifest

    with servers_of(sglang_manifest("dense", paired=False)) as servers, route_over(servers) as router:
        yield Subject(router, "scripted", 100, 45, (16, 64))


SUBJECTS = {"router": on_a_mock, "llamacpp": on_llamacpp, "vllm": on_vllm, "sglang": on_sglang, "long-run": on_a_mock}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUBJECTS, nargs="+", default=SUBJECTS)
    parser.add_argument("--requests", type=int, default=200_000, help="in the long run")
    arguments, missed = parser.parse_args(), []
    for name in arguments.only:
        with SUBJECTS[name]() as subject:
            missed += uvloop.run(
                long_run(subject, arguments.requests) if name == "long-run" else overload(name, subject)
            )
    if missed:
        sys.exit("\n".join(f"Missed: {what}" for what in missed))
    print("Every target was met.")


if __name__ == "__main__":
    main()
