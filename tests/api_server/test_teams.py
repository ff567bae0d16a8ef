"""Teams on a real API server, with the operator, and a real router that checks keys against what it publishes."""

import base64
import json
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import redis
import requests
from click.testing import CliRunner

from cairn_cli.main import cairn
from cairn_cli.processes import free_ports
from tests.rigs.kube import Refused, model_deployment, run, soon, writes
from tests.rigs.services import key_of, service
from tests.rigs.services import team as team_documents

WITHIN_S = 15


@pytest.fixture
def system(api_server):
    yield api_server
    api_server.kubectl("delete", "teams", "--all", "--wait=false")
    secrets = api_server.kubectl("get", "secrets", "--output=name").split()
    if ours := [name for name in secrets if name.endswith("-keys")]:
        api_server.kubectl("delete", "--wait=false", *ours)


@pytest.fixture(scope="module")
def caller(installation):
    """Who a router takes a key for, or the status of its refusal."""
    port, health_port = free_ports(2)
    command = [
        sys.executable,
        "-m",
        "cairn_router",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--health-port={health_port}",
    ]
    (admin_key := installation.folder / "admin-key").write_text(key_of("unused"))
    environment = {"CAIRN_REDIS_URL": installation.redis_url, "CAIRN_ADMIN_KEY_FILE": str(admin_key)}

    def caller(key):
        answer = requests.get(f"http://127.0.0.1:{port}/admin/teams", headers={"x-api-key": key})
        return answer.json()["caller"] if answer.ok else answer.status_code

    with service(command, health_port, environment=environment) as router:
        router.wait_for("/healthz")
        yield caller


def readiness(namespace, name, reason):
    """Waits for the reason, and returns the message."""

    def message():
        conditions = namespace.get("team", name).get("status", {}).get("conditions", [])
        return next((one["message"] for one in conditions if one["reason"] == reason), None)

    return soon(message, WITHIN_S)


def set_values(namespace, secret, **values):
    data = {name: None if value is None else base64.b64encode(value).decode() for name, value in values.items()}
    namespace.kubectl("patch", "secret", secret, "--type=merge", "--patch", json.dumps({"data": data}))


@pytest.mark.smoke
def test_a_new_key_works_is_rotated_and_is_revoked(system, operator, installation, caller):
    printed = CliRunner().invoke(cairn, ["key", "new", "search", "-n", "cairn", "--concurrent-requests=3"]).output
    run("kubectl", "apply", "--filename=-", given=printed)
    system.kubectl("wait", "--for=condition=Ready", "team/search")
    [name] = system.get("secret", "search-keys")["data"]
    old = system.secret("search-keys", name)
    assert (caller(old), caller(key_of("new"))) == ("search", 401)
    assert system.kubectl("get", "teams", "--no-headers").split()[:5] == ["search", "True", "Active", "1", '["*"]']
    assert json.loads(installation.catalog_text())["teams"][0]["limits"]["concurrentRequests"] == 3

    system.kubectl(
        "patch", "secret", "search-keys", "--patch-file", "/dev/stdin", given=f"stringData: {{next: {key_of('new')}}}"
    )
    system.kubectl("wait", "--for=jsonpath={.status.keys}=2", "team/search", f"--timeout={WITHIN_S}s")
    assert (caller(old), caller(key_of("new"))) == ("search", "search")
    set_values(system, "search-keys", **{name: None})
    soon(lambda: caller(old) == 401, WITHIN_S)
    assert caller(key_of("new")) == "search"
    for key in (old, key_of("new")):
        assert key not in installation.catalog_text() + operator.output + json.dumps(system.get("teams"))

    system.kubectl("delete", "secret", "search-keys")
    assert "search-keys is missing" in readiness(system, "search", "SecretMissing")
    assert caller(key_of("new")) == 401
    system.apply(team_documents("search", key_of("new"))[0])
    soon(lambda: caller(key_of("new")) == "search", WITHIN_S)
    system.kubectl("delete", "team", "search")
    soon(lambda: caller(key_of("new")) == 401, WITHIN_S)
    assert all(json.loads(line)["level"] == "info" for line in operator.output.splitlines())


def test_a_flawed_key_counts_for_nobody_and_the_others_still_do(system, operator, caller):
    system.apply(
        *team_documents("a", key_of("a"), key_of("both")),
        *team_documents("b", key_of("b"), key_of("both")),
        *team_documents("c"),
    )
    assert "key-1 of the Secret a-keys is also a key of the Team b" in readiness(system, "a", "KeyShared")
    readiness(system, "b", "KeyShared")
    assert [caller(key) for key in (key_of("a"), key_of("b"), key_of("both"))] == ["a", "b", 401]
    readiness(system, "c", "NoKeys")

    admin_key = system.secret("cairn-admin-key", "key")
    set_values(system, "c-keys", a=b"", b=b"\xff\xfe", c=admin_key.encode(), d=f"{key_of('c')}\n".encode(), e=b"ab")
    message = readiness(system, "c", "KeyInvalid")
    for part in (
        "a of the Secret c-keys is empty",
        "does not fit in a header",
        "is the admin key",
        "be guessed",
        "count: 1.",
    ):
        assert part in message
    assert (caller(key_of("c")), caller(admin_key), caller("ab")) == ("c", 401, 401)


def test_a_team_in_another_namespace_is_told_so_and_takes_nothing_from_the_real_one(system, team, operator, caller):
    system.apply(*team_documents("a", key_of("a")))
    team.apply(*team_documents("a", key_of("stray")), *team_documents("b", key_of("a")))
    for name in "ab":
        assert "Move it and its Secret to cairn." in readiness(team, name, "WrongNamespace")
    readiness(system, "a", "Active")
    assert (caller(key_of("a")), caller(key_of("stray"))) == ("a", 401)


def test_a_restart_refuses_no_good_key_and_writes_nothing(system, team, installation, caller):
    system.apply(*(one for n in range(30) for one in team_documents(f"t{n}", key_of(n))))
    team.apply(*team_documents("stray", key_of("stray")))
    with installation.operator():
        system.kubectl("wait", "--for=condition=Ready", "teams", "--all")
        readiness(team, "stray", "WrongNamespace")
    with redis.Redis.from_url(installation.redis_url) as client, client.pipeline() as unless_written:
        before = writes()
        unless_written.watch("cairn:v1:catalog")
        with installation.operator() as restarted:
            soon(
                lambda: installation.metrics(restarted)("cairn_operator_passes_total", kind="Team", result="ok")[0] >= 4
            )
            assert (writes(), restarted.output, caller(key_of(29))) == (before, "", "t29")
        unless_written.multi()
        assert unless_written.ping().execute() == [True]


@contextmanager
def reading_only(system, *secrets):
    """Narrows the operator's right to read Secrets."""
    role = system.get("clusterrole", "cairn-operator")
    [place] = [n for n, rule in enumerate(role["rules"]) if "secrets" in rule["resources"] and "get" in rule["verbs"]]
    own = [secret["metadata"]["name"] for secret in system.list("secrets") if "cairn" in secret["metadata"]["name"]]
    names = {"path": f"/rules/{place}/resourceNames"}
    patch = partial(system.kubectl, "patch", "clusterrole", "cairn-operator", "--type=json", "--patch")
    patch(json.dumps([names | {"op": "add", "value": [*own, *secrets]}]))
    try:
        yield
    finally:
        patch(json.dumps([names | {"op": "remove"}]))


def test_an_unreadable_secret_costs_its_team_no_key_and_delays_no_other_revocation(system, installation, caller):
    system.apply(*team_documents("a", key_of("a")), *team_documents("b", key_of("b"), key_of("second")))
    with installation.operator():
        soon(lambda: (caller(key_of("a")), caller(key_of("second"))) == ("a", "b"), WITHIN_S)
    with reading_only(system, "b-keys"), installation.operator():
        assert "a-keys cannot be read" in readiness(system, "a", "SecretUnreadable")
        set_values(system, "b-keys", **{"key-0": None})
        soon(lambda: caller(key_of("b")) == 401, WITHIN_S)
        assert (caller(key_of("a")), caller(key_of("second"))) == ("a", "b")
        set_values(system, "b-keys", moved=key_of("a").encode())
        assert "once the Secret a-keys can be read" in readiness(system, "b", "SecretUnreadable")
        assert caller(key_of("a")) == "a"


def test_nor_does_it_cost_a_key_when_redis_has_lost_the_catalog(system, installation, caller):
    system.apply(*team_documents("a", key_of("a")), *team_documents("b", key_of("b")))
    with installation.operator():
        soon(lambda: (caller(key_of("a")), caller(key_of("b"))) == ("a", "b"), WITHIN_S)
    installation.empty_redis()
    with reading_only(system, "b-keys"), installation.operator() as operator:
        soon(lambda: "no catalog to take its keys from" in operator.output, WITHIN_S)
        assert (caller(key_of("a")), caller(key_of("b"))) == ("a", "b")


def test_a_team_is_not_ready_while_routers_cannot_be_told(system, installation):
    system.apply(*team_documents("a", key_of("a")))
    with installation.operator(redis_url=f"redis://127.0.0.1:{free_ports(1)[0]}") as operator:
        readiness(system, "a", "RedisUnavailable")
        assert installation.metrics(operator)("cairn_operator_catalog_published") == [0]


def test_metrics_follow_the_resources(system, team, operator, installation):
    def conditions(**labels):
        return installation.metrics(operator)("cairn_operator_condition", **labels)

    system.apply(team_documents("a")[1])
    team.apply(model_deployment("m"))
    soon(lambda: conditions(resource=f"{team.name}/m", condition="Degraded", reason="NoBlackwellNode") == [1])
    soon(lambda: conditions(kind="Team", resource="cairn/a", condition="Ready", reason="SecretMissing") == [0])
    read = installation.metrics(operator)
    assert read("cairn_operator_catalog_published") == [1]
    assert read("cairn_operator_passes_total", result="failed") == [0, 0]
    system.kubectl("delete", "team", "a")
    team.kubectl("delete", "mdep", "m")
    soon(lambda: not conditions())


def test_metrics_need_a_key_and_a_new_admin_key_needs_no_restart(system, operator, installation):
    def status(key):
        return requests.get(f"{operator.url}/metrics", headers={"Authorization": f"Bearer {key}"}).status_code

    old, new = system.secret("cairn-admin-key", "key"), key_of("a")
    system.apply(*team_documents("a", new))
    readiness(system, "a", "Active")
    assert [status(key) for key in ("", new, installation.metrics_key, old)] == [401, 401, 200, 200]
    set_values(system, "cairn-admin-key", key=new.encode())
    assert "is the admin key" in readiness(system, "a", "KeyShared")
    assert [status(old), status(new)] == [401, 200]
    system.kubectl("delete", "secret", "cairn-admin-key")
    readiness(system, "a", "Active")
    assert system.secret("cairn-admin-key", "key") not in (old, new)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"models": []}, "names no model"),
        ({"models": None}, "models"),
        ({"models": "*"}, "models"),
        ({"keysSecretRef": {"name": "Keys"}}, "is not an object's name"),
        ({"limits": {"concurrentRequests": 0}}, "concurrentRequests"),
        ({"limits": {"requestsPerHour": 1}}, "requestsPerHour"),
    ],
)
def test_the_api_server_and_a_file_refuse_the_same_teams(api_server, tmp_path, spec, named):
    _, document = team_documents("a")
    document["spec"] |= spec
    with pytest.raises(Refused, match=named):
        api_server.apply(document, flags=["--dry-run=server"])
    (tmp_path / "m.yaml").write_text(f"{json.dumps(model_deployment('m'))}\n---\n{json.dumps(document)}")
    rendered = CliRunner().invoke(cairn, ["render", str(tmp_path / "m.yaml")])
    assert rendered.exit_code == 1
    assert named in rendered.output
