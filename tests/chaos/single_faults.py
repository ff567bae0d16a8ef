"""One fault at a time, of workers and Redis, under streams with reasoning and tool calls. No client may notice."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.chaos import faults
from tests.rigs.continuation import DIALECTS, question
from tests.rigs.services import eventually, manifest
from tests.rigs.stack import stack

CLIENTS, QUESTIONS = 4, 8
MENU = {
    "decode": (faults.killed, faults.killed, faults.drained, faults.frozen_briefly, faults.frozen_until_given_up),
    "prefill": (faults.killed, faults.drained),
    "redis": (faults.killed, faults.frozen_briefly, faults.redis_emptied),
}


def run(arguments):
    """Returns each broken promise."""
    spec = manifest(prefill={"replicas": 1, "minTokens": 100}, decode={"replicas": 2}, rollout={"drainTimeout": "1s"})
    chance, endings, injected, done = random.Random(arguments.seed), [], Counter(), threading.Event()
    with stack(spec, routers=2) as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        questions = [question() for _ in range(QUESTIONS)]
        uncut = {(ask, asked): ask(cluster.url, asked) for ask in DIALECTS for asked in questions}

        def client(own):
            while not done.is_set():
                (ask, asked), expected = own.choice(list(uncut.items()))
                try:
                    endings.append("right" if ask(own.choice(cluster.routers).url, asked) == expected else "wrong")
                except Exception as error:
                    endings.append(f"an error: {error}")

        for number in range(CLIENTS):
            pool.submit(client, random.Random(f"{arguments.seed} {number}"))
        try:
            menu = [(part, fault) for part in cluster.parts for fault in MENU.get(part.kind, ())]
            for part, fault in chance.choices(menu, k=arguments.faults):
                fault(cluster, part, chance)
                injected[f"{part.kind}: {fault.__name__.replace('_', ' ')}"] += 1
                eventually(cluster.is_whole)
                # The next fault must not meet a request that has met this one.
                count = len(endings) + 3 * CLIENTS
                eventually(lambda count=count: len(endings) >= count)
                time.sleep(chance.uniform(0, 0.3))
            eventually(lambda: len(endings) >= arguments.requests, 3600)
        finally:
            done.set()
        pool.shutdown()
        continued = sum(router.gauges("cairn_streams_continued_total")[None] for router in cluster.routers)
    for title, counts in (("faults", injected), ("requests", Counter(endings))):
        print(f"\n{counts.total()} {title}", *(f"{n:6} {name}" for name, n in sorted(counts.items())), sep="\n")
    print(f"{continued:.0f} streams were continued.")
    broken = [f"a reply was {ending}" for ending in endings if ending != "right"]
    return broken + ["no fault met a stream"] * (not continued)
