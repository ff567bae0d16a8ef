"""Who gets in: keys that change, web pages on an endpoint with no key, and what the open routes tell."""

import socket

import msgspec
import pytest
import requests

from cairn_cli.processes import free_ports
from cairn_engines.wire import bearer
from cairn_store.catalog import Catalog, Deployment, TeamEntry, WorkerEntry, key_digest
from tests.rigs.replica import replica
from tests.rigs.services import cairn, cairn_up, eventually, key_of, manifest, team

HELLO = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def status(url, key="", **headers):
    return requests.get(url, headers=bearer(key) | headers).status_code


@pytest.mark.parametrize("path", ["/v1/models", "/admin/workers", "/admin/requests", "/metrics"])
def test_a_page_that_has_pointed_its_name_at_loopback_reads_nothing(endpoint, path):
    assert status(endpoint.url + path, Host="rebound.example:8000") == 403
    assert status(endpoint.url + path, "any-key", Host="rebound.example:8000") == 403
    assert status(endpoint.url + path, endpoint.admin_key, Host="my-proxy.example") == 200
    assert status(endpoint.url + path, "any-key", Host="localhost:8000") == 200


def test_another_sites_page_cannot_post_to_loopback_and_the_endpoints_own_can(endpoint):
    def post(origin):
        headers = {"Origin": origin, "Content-Type": "text/plain"}
        return requests.post(f"{endpoint.url}/v1/chat/completions", msgspec.json.encode(HELLO), headers=headers)

    refusal = post("https://site.example")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "foreign_origin")
    assert post(endpoint.url).ok


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    worker = WorkerEntry("w", f"http://127.0.0.1:{free_ports(1)[0]}", "decode", "r", "openai")
    deployments = (
        Deployment("coming", (), "token"),
        Deployment("abandoned", (), "token", expects_workers=False),
        Deployment("ending", (worker,), "token", expects_workers=False),
    )
    teams = (TeamEntry("a", models=("*",), key_digests=(key_digest(key_of("a")),)),)
    with replica(tmp_path_factory.mktemp("replica"), Catalog(deployments, teams)) as one:
        yield one


@pytest.mark.slow
def test_metrics_need_the_admin_key_or_their_own_which_opens_nothing_else(router):
    keys = ("", "wrong", key_of("a"), "admin-1", "metrics-1")
    assert [status(f"{router.health_url}/metrics", key) for key in keys] == [401, 401, 403, 200, 200]
    assert {status(router.url + path, "metrics-1") for path in ("/v1/models", "/admin/teams")} == {401}
    assert {status(router.health_url + path) for path in ("/healthz", "/readyz")} == {200}


@pytest.mark.slow
def test_a_model_with_no_worker_and_none_coming_is_not_listed(router):
    listed = requests.get(f"{router.url}/v1/models", headers=bearer(key_of("a"))).json()["data"]
    assert [model["id"] for model in listed] == ["coming", "ending"]


@pytest.mark.slow
def test_a_replica_follows_its_key_file_and_stays_shut_while_that_holds_no_key(router):
    file, url = router.folder / "admin", f"{router.url}/admin/workers"
    for spoil in (lambda: file.write_text("\n"), file.unlink):
        file.write_text("admin-2")
        eventually(lambda: status(url, "admin-2") == 200, 10)
        assert status(url, "admin-1") == 401
        spoil()
        eventually(lambda: status(url, "admin-2") == 401, 10)
        assert (status(url), status(url, Authorization="Bearer ")) == (401, 401)
        assert status(f"{router.url}/v1/models", key_of("a")) == 200
    file.write_text("admin-1")
    eventually(lambda: status(url, "admin-1") == 200, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "other_key", "refusal"),
    [
        ("/v1/chat/completions", {}, 401),
        ("/v1/embeddings", {}, 401),
        ("/admin/render", {"x-api-key": key_of("a")}, 403),
    ],
)
def test_an_upload_that_outlasts_its_key_is_refused(router, path, other_key, refusal):
    def change_key(key):
        (router.folder / "admin").write_text(key)
        eventually(lambda: status(f"{router.url}/admin/workers", key) == 200, 10)

    def body():
        yield b" "
        change_key("admin-2")
        yield msgspec.json.encode(HELLO)

    try:
        assert requests.post(router.url + path, body(), headers=bearer("admin-1") | other_key).status_code == refusal
    finally:
        change_key("admin-1")


@pytest.mark.slow
@pytest.mark.skipif(not _has_ipv6(), reason="this machine has no IPv6")
def test_a_replica_listens_on_ipv6(tmp_path):
    with replica(tmp_path, Catalog(()), host="::1") as router:
        assert status(f"{router.url}/v1/models", "admin-1") == 200


@pytest.mark.slow
def test_cairn_up_guards_its_metrics_and_takes_a_rotated_key():
    with cairn_up(manifest(decode={"replicas": 1}), *team("a", key_of("a"))) as up:
        old = up.admin_key
        assert [status(f"{up.url}/metrics", key) for key in ("", old)] == [401, 200]
        (up.folder / "state/admin-key").write_text("a-new-admin-key\n")
        eventually(lambda: status(f"{up.url}/admin/workers", "a-new-admin-key") == 200, 10)
        assert status(f"{up.url}/admin/workers", old) == 401


@pytest.mark.slow
def test_readiness_names_a_missing_worker_only_to_the_admin():
    missing = f"127.0.0.1:{free_ports(1)[0]}"
    with cairn("route", "--worker", f"http://{missing}") as route:
        route.wait_for("/healthz")
        stranger, admin = (requests.get(f"{route.url}/readyz", headers=one) for one in ({"Host": "a.example"}, {}))
    assert (stranger.status_code, missing in stranger.text, missing in admin.text) == (503, False, True)
