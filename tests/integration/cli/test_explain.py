"""`cairn explain` on a worker with one slot: the slowest turns, refusals and the queue."""

import json
import re
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from typing import get_args

import openai
import pytest
import requests
from click.testing import CliRunner

from cairn_cli.explain import listing
from cairn_cli.main import cairn
from cairn_router.api.ui.reasons import REASONS
from cairn_router.scheduling.fair_queue import MAX_WAITING
from cairn_store.requests import Cause, Detail, Phases, RequestRecord
from tests.rigs.agent import Agent, sdk
from tests.rigs.services import cairn_up, eventually, manifest, team

HELLO = {"model": "scripted", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def small():
    one_slot = manifest(engine={"type": "llamacpp", "args": ["--parallel=1", "--threads=1"]}, decode={"replicas": 1})
    teams = [document for name in ("edits", "waits", "floods", "idle") for document in team(name, key(name))]
    with cairn_up(one_slot, *teams, *team("capped", key("capped"), requests_per_minute=1)) as up:
        yield up


def key(name):
    return f"the-key-of-the-team-{name}"


def explain(up, *words, api_key=None):
    environment = {"CAIRN_API_KEY": up.admin_key if api_key is None else api_key}
    return CliRunner().invoke(cairn, ["explain", "--url", up.url, *words], env=environment, catch_exceptions=False)


def get(up, path):
    return requests.get(f"{up.url}/admin/{path}", headers={"x-api-key": up.admin_key}).json()


def rows(text):
    """By their first cell."""
    return {cells[0]: cells[1:] for cells in (re.split(" {2,}", line) for line in text.splitlines())}


@contextmanager
def worker_full(up):
    body = HELLO | {"max_tokens": 16_000, "stream": True, "extra_body": {"ignore_eos": True}}
    with sdk(up.url, up.admin_key).chat.completions.create(**body):
        yield


def test_the_slowest_turns_of_a_team_and_what_to_change(small):
    sdk(small.url, small.admin_key).chat.completions.create(**HELLO)
    agent = Agent(small.url, headers={"x-api-key": key("edits")})
    steps = [agent.say(call=True), agent.give_result(call=True), agent.give_result(900, call=True)]
    agent.messages[3]["content"] = "[pruned]"
    steps.append(edited := agent.give_result(max_tokens=1))
    records = {step.id: get(small, f"requests/{step.id}") for step in steps}

    text = explain(small, "--team", "edits", "--since", "1h30m").stdout
    table = rows(text)
    assert "4 turns of edits in the last 1h30m" in text
    slowest_first = sorted(records.values(), key=lambda record: -record["seconds"]["first_token"])
    listed = [table[name][3] for name in table if name.startswith("req_")]
    assert listed == [f"{record['seconds']['first_token']:.2f} s" for record in slowest_first]
    assert table[edited.id][-3:] == [f"{edited.waited:,}", f"{edited.prompt_tokens:,}", "history-edited at messages[3]"]
    recomputed = edited.waited - records[edited.id]["floor_tokens"]
    assert table["history-edited"][-2:] == [f"{recomputed:,}", REASONS["history-edited"].advice]
    assert (table["hit"][0], recomputed > 900) == ("2", True)

    assert rows(explain(small, api_key=key("edits")).stdout)[edited.id] == table[edited.id]
    assert "_admin" in explain(small).stdout
    assert "no turns in the last 1h" in explain(small, api_key=key("idle")).stdout
    time.sleep(1)
    assert "no turns of edits in the last 1s" in explain(small, "--team", "edits", "--since", "1s").stdout


@pytest.mark.parametrize(
    ("words", "api_key", "said"),
    [
        (["--since", "yesterday"], None, "'yesterday' is not a duration"),
        (["--since", "0s"], None, "a second or more"),
        (["--team", "a&b=c"], None, "There is no team 'a&b=c'"),
        (["--team", "edits"], key("idle"), "needs the admin key"),
        ([], "", "Put the key in CAIRN_API_KEY"),
        (["req_1", "--since", "1h"], None, "without a REQUEST_ID"),
        ([""], None, "REQUEST_ID is empty"),
    ],
)
def test_bad_input_is_named(small, words, api_key, said):
    result = explain(small, *words, api_key=api_key)
    assert (result.exit_code != 0, said in result.stderr) == (True, True), result.output


def test_a_429_names_its_limit(small):
    chat = sdk(small.url, key("capped")).chat.completions
    chat.create(**HELLO)
    with pytest.raises(openai.RateLimitError) as refusal:
        chat.create(**HELLO)
    text = explain(small, refusal.value.request_id, api_key=key("capped")).stdout
    assert "the team capped had reached its limit requestsPerMinute. Raise limits.requestsPerMinute" in text
    assert "worker" not in text


def test_time_in_the_queue_is_told_apart_from_the_cache(small):
    agent = Agent(small.url, headers={"x-api-key": key("waits")})
    with ThreadPoolExecutor() as pool:
        with worker_full(small):
            waiting = pool.submit(agent.say, max_tokens=1)
            time.sleep(2.5)
        step = waiting.result()
    queue_s = get(small, f"requests/{step.id}")["seconds"]["queue"]
    said = f"{queue_s:.2f} s of that in the queue for its worker: if that recurs, add decode workers"
    assert said in explain(small, step.id).stdout
    table = rows(explain(small, "--team", "waits").stdout)
    assert table["queue"][:2] == ["1", f"{queue_s:.2f} s"]
    assert list(table).index("queue") < list(table).index("first-turn")


def test_a_full_queue_and_a_client_that_leaves_it(small):
    with worker_full(small):
        with ExitStack() as stack:
            flood, refused = {}, None
            while not refused:
                while len(flood) <= MAX_WAITING:
                    client = stack.enter_context(closing(HTTPConnection(small.url.removeprefix("http://"))))
                    client.request("POST", "/v1/chat/completions", json.dumps(HELLO), {"x-api-key": key("floods")})
                    flood[client.sock] = client
                [answered, *_], _, _ = select.select(list(flood), [], [], 60)
                response = flood.pop(answered).getresponse()
                # On a busy machine the router sheds a part of the burst, and those leave no record.
                if b"This router is full" not in response.read():
                    refused = response.headers["x-request-id"]
        [left] = eventually(lambda: get(small, "requests?team=floods&limit=1"))
    assert "workers of scripted were full, and so was the team floods's queue" in explain(small, refused).stdout
    assert re.search("was left by its client .* requests queue while", explain(small, left["id"]).stdout)


def test_a_name_cannot_steer_the_terminal():
    record = RequestRecord("req_1", 0, "t", "\x1b[2Jm\n", 503, seconds=Phases(total=2))
    assert rows(listing([record], "now"))["req_1"][2:] == [
        r"'\x1b[2Jm\n'",
        *"----",
        "no-worker (status 503 after 2.00 s)",
    ]


def test_every_cause_has_words():
    assert {*get_args(Cause), *get_args(Detail)} <= REASONS.keys()
