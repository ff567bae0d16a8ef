"""Seeded faults of workers, routers and Redis, under traffic.

The seed fixes the faults and the conversations, but not how they interleave.
"""

import math
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from tests.chaos import faults
from tests.chaos.clients import ask, converse
from tests.rigs.agent import words
from tests.rigs.scripted_model import scripted_model
from tests.rigs.services import eventually, manifest, team
from tests.rigs.stack import stack

KEY = "the-chaos-team-s-key"
CLIENTS, FAULTS_AT_ONCE, CONTROLS = 5, 2, 40
TOLERANCE = 0.004
"""Batches of other sizes round differently. The report sets it beside what a wrong history does.

A distance is over 64 log-probabilities at most, so no single one can be more than eight times this far off.
"""


def inject(cluster, seed, count, outages, of_kind=faults.OF_KIND):
    chance, locks = random.Random(seed), defaultdict(threading.Lock)
    menu = [(part, fault) for part in cluster.parts for fault in of_kind[part.kind]]
    plan = chance.sample(menu * math.ceil(count / len(menu)), count)

    def one(number):
        part, fault = plan[number]
        with locks[part.name]:
            since = time.monotonic()
            fault(cluster, part, random.Random(f"{seed} {number}"))
            if part.kind == "router" and fault is faults.killed:
                outages[part.url].append((since, time.monotonic()))
        time.sleep(0.5)

    with ThreadPoolExecutor(FAULTS_AT_ONCE) as pool:
        list(pool.map(one, range(count)))
    return Counter(f"{part.kind}: {fault.__name__.replace('_', ' ')}" for part, fault in plan)


def loads(cluster):
    """Every count of work under way that is not zero."""
    counts = {"the team's running requests": cluster.client.zcount("cairn:v1:running:chaos", time.time(), "+inf")}
    for parts, names in (
        (cluster.routers, ("cairn_worker_active_requests", "cairn_worker_queued_requests")),
        (cluster.workers.values(), ("cairn_slots_busy", "cairn_slots_waiting", "llamacpp:requests_processing")),
    ):
        counts |= {f"{name} on {part.name}": sum(part.gauges(name).values()) for part in parts for name in names}
    return {name: count for name, count in counts.items() if count}


def distance(outcome, cold):
    """The root mean square difference in the likeliest tokens' log-probabilities, over all that the client got."""
    pairs = zip(outcome.logprobs, cold.logprobs, strict=False)
    gaps = [got.get(token, -999) - right[token] for got, right in pairs for token in list(right)[:4]]
    return math.hypot(*gaps) / math.sqrt(len(gaps) or 1)


def cold_run(cluster, body):
    cold = ask(cluster.url, body, {"x-cairn-cold": "1"})
    assert (cold.ending, cold.cached_tokens, bool(cold.logprobs)) == ("whole", 0, True), cold
    return cold


def with_another_opening(body):
    """What a turn would be given if it resumed from another conversation's state, and went on rightly from there."""
    system, first, *rest = body["messages"]
    return body | {"messages": [system, first | {"content": words(len(first["content"].split()))}, *rest]}


def judge(cluster, outcomes, outages):
    """Yields each broken promise."""
    for outcome in outcomes:
        if outcome.ending in ("hung", "short") or (outcome.ending == "error" and outcome.status != 503):
            yield f"a request ended as {outcome.ending!r}, with the status {outcome.status}"
        overlaps = (since < outcome.ended_at and outcome.started_at < until for since, until in outages[outcome.url])
        if outcome.ending == "broken" and not any(overlaps):
            yield "a request lost its connection to a router that was not killed"
    answered = [outcome for outcome in outcomes if outcome.logprobs or outcome.ending == "whole"]
    whole = [outcome for outcome in answered if outcome.ending == "whole"]
    later = [outcome for outcome in whole if len(outcome.body["messages"]) > 2][:CONTROLS]
    with ThreadPoolExecutor(3) as pool:
        colds = list(pool.map(lambda outcome: cold_run(cluster, outcome.body), answered))
        controls = list(pool.map(lambda one: distance(one, cold_run(cluster, with_another_opening(one.body))), later))
    distances = list(map(distance, answered, colds))
    for outcome, cold, gap in zip(answered, colds, distances, strict=True):
        if gap > TOLERANCE:
            yield f"an answer is {gap:.3f} from its cold run"
        ends = [(one.message, one.finish_reason, len(one.logprobs)) for one in (outcome, cold)]
        if outcome.ending == "whole" and ends[0] != ends[1]:
            yield f"a reply ended cleanly as {ends[0]}, and its cold run as {ends[1]}"
    reused = sum(outcome.cached_tokens > 0 for outcome in whole)
    print(f"\n{len(answered)} answers were compared with cold runs, and {reused} of them had reused state.")
    print(
        f"The furthest is {max(distances):.4f} away. A wrong first message puts one at least {min(controls):.4f} away."
    )
    if min(controls) <= TOLERANCE:
        yield "the comparison cannot tell a wrong history from a right one"


def _run(cluster, arguments):
    outcomes, outages, done = [], defaultdict(list), threading.Event()
    urls = [router.url for router in cluster.routers]
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(converse, f"{arguments.seed} {n}", urls, KEY, outcomes, done) for n in range(CLIENTS)]
        try:
            injected = inject(cluster, arguments.seed, arguments.faults, outages)
            eventually(lambda: len(outcomes) >= arguments.requests or any(one.done() for one in clients), 3600)
        finally:
            done.set()
    for client in clients:
        client.result()
    endings = Counter(outcome.ending for outcome in outcomes)
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    for title, counts in (("faults", injected), ("requests", endings), ("errors", errors)):
        print(f"\n{counts.total()} {title}", *(f"{n:6} {name}" for name, n in sorted(counts.items())), sep="\n")

    eventually(cluster.is_whole, 60)
    deadline = time.monotonic() + 60
    eventually(lambda: not loads(cluster) or time.monotonic() > deadline, 120, every_s=0.5)
    stuck = [f"{name} stays at {count}" for name, count in loads(cluster).items()]
    crashes = [line for part in cluster.routers for line in part.output.splitlines() if "Traceback" in line]
    return [*stuck, *crashes, *judge(cluster, outcomes, outages)]


def chaos_stack():
    spec = {"prefill": {"replicas": 1, "minTokens": 100}, "decode": {"replicas": 3}, "reasoning": {"history": "strip"}}
    spec["model"] = {"source": f"file://{scripted_model(attentive=True).path}", "contextLength": 4096}
    return stack(manifest(**spec), *team("chaos", KEY, concurrentRequests=100), routers=2)


def run(arguments):
    """Returns each broken promise."""
    with chaos_stack() as cluster:
        return _run(cluster, arguments)
