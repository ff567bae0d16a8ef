"""Workers fail and Redis stalls, and each request's usage must still be what its client was told."""

import itertools
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import requests

from cairn_engines.wire import bearer
from tests.chaos import faults
from tests.chaos.clients import converse
from tests.chaos.failing_parts import CLIENTS, KEY, chaos_stack, inject, loads
from tests.rigs.services import eventually

# A router that is killed forgets its open requests, and this Redis has no disk.
_FAULTS = faults.OF_KIND | {"router": (faults.frozen_briefly,), "redis": (faults.frozen_briefly,)}
_COUNTS = ("cached_tokens", "computed_tokens", "output_tokens")
# Fewer than the users that a team's usage keeps apart in a day.
_MAX_USERS = 450


def judge(outcomes, rows):
    """Requests share a user only once the users have run out."""
    billed, of_user = {row["user"]: row for row in rows}, defaultdict(list)
    for outcome in outcomes:
        of_user[outcome.body["user"]].append(outcome)
    for user in billed.keys() - of_user.keys():
        yield f"usage has the unknown user {user!r}"
    for user, its in of_user.items():
        whole, cut = [one for one in its if one.ending == "whole"], [one for one in its if one.ending != "whole"]
        told = [sum(one.cached_tokens for one in whole), sum(one.prompt_tokens - one.cached_tokens for one in whole)]
        told.append(sum(one.output_tokens for one in whole))
        got = [billed.get(user, {}).get(name, 0) for name in _COUNTS]
        if not cut and got != told:
            yield f"clients were told {told}, and usage has {got}"
        # An estimate may be off by a reply's frame.
        least, most = sum(len(one.logprobs) for one in cut), sum(2 * one.body["max_tokens"] for one in cut)
        if not least <= got[-1] - told[-1] <= most:
            yield f"cut streams gave {least} tokens, and usage has {got[-1] - told[-1]}"


def run(arguments):
    outcomes, done, users = [], threading.Event(), itertools.cycle(map(str, range(_MAX_USERS)))
    with chaos_stack() as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        urls = [router.url for router in cluster.routers]
        seeds = [f"{arguments.seed} {number}" for number in range(CLIENTS)]
        clients = [pool.submit(converse, seed, urls, KEY, outcomes, done, users) for seed in seeds]
        try:
            inject(cluster, arguments.seed, arguments.faults // 4, defaultdict(list), _FAULTS)
        finally:
            done.set()
        for client in clients:
            client.result()

        def rows():
            return requests.get(f"{urls[0]}/admin/usage?by=user&since=1d", headers=bearer(KEY)).json()

        eventually(lambda: not loads(cluster), 120, every_s=0.5)
        print(f"{len(outcomes)} requests: {dict(Counter(outcome.ending for outcome in outcomes))}")
        with suppress(AssertionError):  # What Redis did not take at once is added within seconds.
            eventually(lambda: not any(judge(outcomes, rows())), 15, every_s=1)
        return list(judge(outcomes, rows()))
