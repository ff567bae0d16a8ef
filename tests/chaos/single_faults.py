"""One fault at a time, under streams with reasoning and tool calls. No client may notice, unless its router dies."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.chaos import faults
from tests.rigs.continuation import DIALECTS, ask_chat, question
from tests.rigs.services import eventually, manifest
from tests.rigs.stack import stack

CLIENTS, QUESTIONS = 4, 8
# Beside a whole reply in each dialect, of 245 tokens.
SHORT_REPLIES = (2, 4, 8, 12, 16, 24, 32)
MENU = {
    "decode": (faults.killed, faults.killed, faults.drained, faults.frozen_briefly, faults.frozen_until_given_up),
    "prefill": (faults.killed, faults.drained),
    "redis": (faults.killed, faults.frozen_briefly, faults.redis_emptied),
    "router": (faults.killed,),
}
LOST = "lost with its router"


class Traffic:
    def __init__(self, cluster):
        questions = [question() for _ in range(QUESTIONS)]
        asks = [*DIALECTS, *(partial(ask_chat, max_tokens=tokens) for tokens in SHORT_REPLIES)]
        self._uncut = [(ask, asked, ask(cluster.url, asked)) for ask in asks for asked in questions]
        self.routers = list(cluster.routers)
        """Those that get new requests, as behind a Service."""
        self.endings, self.done = [], threading.Event()
        self._open = set()
        self.due = 0
        """Beyond this many requests, clients pause between two, so that workers restart sooner."""

    def client(self, chance):
        while not self.done.is_set():
            (ask, asked, expected), router = chance.choice(self._uncut), chance.choice(self.routers)
            process = router.process
            self._open.add(request := object())
            try:
                self.endings.append("right" if ask(router.url, asked) == expected else "wrong")
            except Exception as error:
                self.endings.append(LOST if process in router.killed else f"an error: {error!r}")
            self._open.remove(request)
            self.done.wait(chance.uniform(1, 3) if len(self.endings) > self.due else 0)

    def wait_for(self, count):
        """And for the requests that are open now, so that none of them meets the next fault too."""
        earlier = self._open.copy()
        eventually(lambda: earlier.isdisjoint(self._open.copy()), 600)
        self.due = max(count, len(self.endings)) + CLIENTS
        eventually(lambda: len(self.endings) >= count, 3600)


def continued(routers):
    return round(sum(router.gauges("cairn_streams_continued_total")[None] for router in routers))


def run(arguments):
    """Returns each broken promise."""
    spec = manifest(prefill={"replicas": 1, "minTokens": 100}, decode={"replicas": 2}, rollout={"drainTimeout": "1s"})
    chance, injected, streams = random.Random(arguments.seed), Counter(), 0
    with stack(spec, routers=2) as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        traffic = Traffic(cluster)
        for number in range(CLIENTS):
            pool.submit(traffic.client, random.Random(f"{arguments.seed} {number}"))
        try:
            menu = [(part, fault) for part in cluster.parts for fault in MENU[part.kind]]
            for part, fault in chance.choices(menu, k=arguments.faults):
                streams += continued([part] if part.kind == "router" else [])
                traffic.routers = [router for router in cluster.routers if router is not part]
                fault(cluster, part, chance)
                injected[name := f"{part.kind}: {fault.__name__.replace('_', ' ')}"] += 1
                eventually(cluster.is_whole)
                traffic.routers = cluster.routers
                traffic.wait_for(len(traffic.endings) + 3 * CLIENTS)
                print(f"{injected.total():5} {name:32} {dict(Counter(traffic.endings))}", flush=True)
            traffic.wait_for(arguments.requests)
        finally:
            traffic.done.set()
        pool.shutdown()
        streams += continued(cluster.routers)
    for title, counts in (("faults", injected), ("requests", Counter(traffic.endings))):
        print(f"\n{counts.total()} {title}", *(f"{n:6} {name}" for name, n in sorted(counts.items())), sep="\n")
    print(f"{streams} streams were continued.")
    broken = [f"a reply was {ending}" for ending in traffic.endings if ending not in ("right", LOST)]
    return broken + ["no fault met a stream"] * (not streams)
