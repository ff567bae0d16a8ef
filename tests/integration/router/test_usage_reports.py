"""Usage from real requests, as /admin/usage and `cairn usage` give it, and across restarts."""

import csv
import json
from contextlib import contextmanager

import pytest
import requests
from click.testing import CliRunner

from cairn_cli.main import cairn
from cairn_cli.processes import free_ports
from cairn_store.usage import COUNTS, today
from tests.rigs.agent import words
from tests.rigs.services import cairn_route, cairn_up, eventually, key_of, manifest, stock_servers, team

MODEL = manifest(model={"aliases": ["default"]}, decode={"replicas": 1})
MESSAGES = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def up():
    teams = [one for name in ("cut", "dialects", "sheet") for one in team(name, key_of(name))]
    teams += [*team("two", key_of("old"), key_of("new")), *team("poor", key_of("poor"), tokensPerMonth=5)]
    with cairn_up(MODEL, *teams) as running:
        yield running


def post(at, key, path="chat/completions", **fields):
    body = {"model": "scripted", "messages": MESSAGES, "max_tokens": 3} | fields
    body = {name: value for name, value in body.items() if value is not None}
    return requests.post(f"{at.url}/v1/{path}", json=body, headers={"x-api-key": key}, stream="stream" in fields)


def get(at, key, **query):
    return requests.get(f"{at.url}/admin/usage", query, headers={"x-api-key": key})


def told(*responses):
    usages = [response.json()["usage"] for response in responses]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    prompt, output = (sum(usage[name] for usage in usages) for name in ("prompt_tokens", "completion_tokens"))
    return dict(zip(COUNTS, (len(usages), cached, prompt - cached, output), strict=True))


@contextmanager
def endless(at, key):
    """Yields the lines after its first twenty."""
    with post(at, key, stream=True, ignore_eos=True, max_tokens=None) as stream:
        lines = filter(None, stream.iter_lines())
        assert all(b"choices" in next(lines) for _ in range(20))
        yield lines


def run(up, *arguments):
    return CliRunner().invoke(cairn, ["usage", "--url", up.url, *arguments], env={"CAIRN_API_KEY": key_of("sheet")})


def test_rows_are_what_clients_were_told_and_a_team_sees_only_its_own(up):
    history = [{"role": "system", "content": words(600)}, *MESSAGES]
    first = post(up, key_of("old"), messages=history, user="ann")
    history += [first.json()["choices"][0]["message"], *MESSAGES]
    second = post(up, key_of("old"), messages=history, user="ann", model="default")
    third = post(up, key_of("new"))
    assert post(up, key_of("new"), messages=[{"role": "user", "content": words(20_000)}]).status_code == 400
    admins = post(up, up.admin_key)
    assert told(second)["cached_tokens"] > 0
    assert f'"completion_tokens":{told(third)["output_tokens"]}' in up.output

    same = {"day": str(today()), "team": "two", "model": "scripted"}
    own = [
        same | {"key": "key-0", "user": "ann"} | told(first, second),
        same | {"key": "key-1", "user": ""} | told(third),
    ]
    assert get(up, key_of("new")).json() == get(up, up.admin_key, team="two").json() == own
    by_team = get(up, up.admin_key, by="team", since="7d").json()
    assert {"team": "two"} | told(first, second, third) in by_team
    assert {"team": "_admin"} | told(admins) in by_team
    assert get(up, key_of("new"), until="2d").json() == []
    assert [get(up, key, team="two").status_code for key in (key_of("cut"), "wrong")] == [403, 401]


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"by": "team,colour"}, "Write some of day, team"),
        ({"since": "2027-13-01"}, "`since` is '2027-13-01'"),
        ({"until": ""}, "`until` is ''"),
        ({"since": "1d", "until": "3d"}, "after `until`"),
    ],
)
def test_a_bad_query_is_explained(up, query, said):
    response = get(up, up.admin_key, **query)
    assert (response.status_code, said in response.json()["error"]["message"]) == (400, True)


def test_each_dialect_names_its_user(up):
    key = key_of("dialects")
    assert post(up, key, "messages", metadata={"user_id": "ann"}).ok
    assert post(up, key, "responses", messages=None, input="Go", safety_identifier="bob").ok
    assert post(up, key, "completions", messages=None, prompt="Go", user="cy").ok
    assert [row["user"] for row in get(up, key).json()] == ["ann", "bob", "cy"]


def test_a_stream_that_its_client_left_is_counted(up):
    with endless(up, key_of("cut")):
        pass
    [row] = eventually(lambda: get(up, key_of("cut")).json())
    assert (row["requests"], row["computed_tokens"] > 0, row["output_tokens"] >= 19) == (1, True, True)


def test_a_spent_budget_refuses_and_a_refusal_is_no_usage(up):
    answered, refused = post(up, key_of("poor")), post(up, key_of("poor"))
    assert (refused.status_code, "tokensPerMonth, of 5. It starts afresh" in refused.text) == (429, True)
    assert get(up, key_of("poor"), by="team").json() == [{"team": "poor"} | told(answered)]


def test_the_command_prints_a_table_json_and_safe_csv(up):
    safe = {"=1+1": "'=1+1", " @a": "' @a", 'a;"-1': "a;'\"-1", "ann@a-b.io, jr": "ann@a-b.io, jr"}
    total = told(*(post(up, key_of("sheet"), user=user) for user in safe))
    assert json.loads(run(up, "--json").output) == get(up, key_of("sheet")).json()
    rows = list(csv.DictReader(run(up, "--csv", "--by", "user").output.splitlines()))
    assert [(row["user"], row["requests"]) for row in rows] == [(safe[user], "1") for user in sorted(safe)]
    figures = [f"{count:,}" for count in total.values()]
    assert [line.split() for line in run(up, "--by", "team,model").output.splitlines()] == [
        ["TEAM", "MODEL", "REQUESTS", "CACHED", "COMPUTED", "OUTPUT"],
        ["sheet", "scripted", *figures],
        ["TOTAL", *figures],
    ]
    for bad, said in [("--json --csv", "not both"), ("--since 7", "like 7d"), ("--team two", "needs the admin key")]:
        result = run(up, *bad.split())
        assert (result.exit_code > 0, said in result.output) == (True, True)


def requests_counted(at):
    response = get(at, at.admin_key, by="team")
    return response.ok and sum(row["requests"] for row in response.json())


@pytest.mark.slow
def test_cairn_up_keeps_it_when_the_router_redis_or_itself_restarts(tmp_path):
    place = {"port": free_ports(1)[0], "folder": tmp_path}
    with cairn_up(MODEL, **place) as up:
        assert post(up, up.admin_key).ok
        (router := up.child("cairn_router")).kill()
        eventually(lambda: up.child("cairn_router") not in (None, router))
        up.wait_for("/readyz")
        assert requests_counted(up) == 1
        eventually(lambda: list(tmp_path.glob("state/*/usage/*.json")))
        up.child("redis-server").kill()
        assert post(up, up.admin_key).ok
        eventually(lambda: requests_counted(up) == 2)
        with endless(up, up.admin_key):
            up.process.terminate()
            up.process.wait(30)
    with cairn_up(MODEL, **place) as up:
        assert requests_counted(up) == 3


@pytest.mark.slow
def test_cairn_route_keeps_it_with_the_stream_that_its_end_cut(tmp_path):
    place = {"port": free_ports(1)[0], "folder": tmp_path}
    with stock_servers(1) as [server]:
        with cairn_route([server.url], **place) as route, endless(route, route.admin_key):
            route.process.terminate()
            route.process.wait(30)
        with cairn_route([server.url], **place) as route:
            assert requests_counted(route) == 1
