"""A router whose catalog has a canary, over scripted workers."""

from collections import Counter
from contextlib import ExitStack, contextmanager

import requests

from cairn_store.catalog import Canary, Catalog, Deployment, Lora, WorkerEntry
from tests.rigs.agent import words
from tests.rigs.replica import replica
from tests.rigs.scripted_worker import JSON, STREAM, choice, event, scripted_worker

REVISIONS = ["old", "old", "old", "new"]


@contextmanager
def beside_a_canary(folder, percent):
    """Yields the router and the canary's worker, which alone takes adapters."""
    with ExitStack() as stack:
        workers = [stack.enter_context(scripted_worker()) for _ in REVISIONS]
        entries = tuple(
            WorkerEntry(f"{revision}-{number}", worker.url, "decode", revision, "openai", takes_adapters=number == 3)
            for number, (revision, worker) in enumerate(zip(REVISIONS, workers, strict=True))
        )
        fields = {"canary": Canary("new", "old", percent), "adapters": (Lora("sql", "/sql"),)}
        catalog = Catalog((Deployment("scripted", entries, "", **fields),))
        yield stack.enter_context(replica(folder, catalog, "--no-auth")), workers[-1]


def ask(router, model="scripted", **fields):
    body = {"model": model, "messages": [{"role": "user", "content": words(5)}], **fields}
    return requests.post(f"{router.url}/v1/chat/completions", json=body)


def served(router, count, **fields):
    responses = [ask(router, **fields) for _ in range(count)]
    assert all(response.ok for response in responses)
    return Counter(response.headers["x-cairn-worker"][:3] for response in responses)


def test_the_share_is_the_canarys_and_not_its_workers(tmp_path):
    with beside_a_canary(tmp_path, 75) as (router, _):
        assert 115 < served(router, 200)["new"] < 185


def test_what_the_canary_fails_goes_to_the_stable_revision(tmp_path):
    with beside_a_canary(tmp_path, 99) as (router, canary):
        canary.answer = lambda _: (500, JSON, [b"{}"])
        assert served(router, 10) == {"old": 10}


def test_a_canary_that_cuts_streams_loses_its_share(tmp_path):
    with beside_a_canary(tmp_path, 99) as (router, canary):
        canary.answer = lambda _: (200, STREAM, [event(choice("Ye"))])
        assert served(router, 30, stream=True)["old"] > 15


def test_an_adapter_goes_to_the_revision_that_takes_it(tmp_path):
    with beside_a_canary(tmp_path, 1) as (router, _):
        assert served(router, 10, model="sql") == {"new": 10}
