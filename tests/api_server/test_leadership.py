"""Two operators, and routers that ask the leader while Redis is away."""

import sys
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import redis
import requests

from cairn_cli.processes import free_ports
from cairn_engines.wire import bearer
from tests.api_server.kubelet import LLAMACPP, model_deployment
from tests.rigs.kube import soon
from tests.rigs.relay import relay
from tests.rigs.services import key_of, redis_server, service
from tests.rigs.services import team as team_documents


def leads(installation, operator):
    return installation.metrics(operator)("cairn_operator_leader") == [1]


def passes(installation, operator):
    return sum(installation.metrics(operator)("cairn_operator_passes_total"))


def test_only_the_leader_acts_and_the_other_takes_over_when_it_stops_or_dies(team, installation):
    with installation.operator() as first, installation.operator() as second:
        team.apply(model_deployment("a", engine=LLAMACPP))
        soon(lambda: "a" in installation.catalog())
        assert (leads(installation, first), leads(installation, second)) == (True, False)
        assert passes(installation, second) == 0
        assert installation.metrics(second)("cairn_operator_catalog_published") == []

        first.process.terminate()
        first.process.wait(30)
        holder = installation.system.get("lease", "cairn-operator")["spec"].get("holderIdentity")
        assert not holder or soon(lambda: leads(installation, second), timeout_s=5)
        team.apply(model_deployment("b", engine=LLAMACPP))
        soon(lambda: installation.catalog().keys() >= {"a", "b"})

        with installation.operator() as third:
            second.process.kill()
            team.kubectl("delete", "mdep", "a")
            soon(lambda: "a" not in installation.catalog())
            assert leads(installation, third)
            assert "b" in installation.catalog()


def test_a_leader_that_was_frozen_finds_its_successor_and_publishes_nothing_old(team, installation):
    team.apply(model_deployment("old", engine=LLAMACPP))
    with installation.operator() as first, installation.operator() as second:
        soon(lambda: "old" in installation.catalog())
        first.process.suspend()
        try:
            team.kubectl("delete", "mdep", "old")
            soon(lambda: "old" not in installation.catalog())
        finally:
            first.process.resume()

        def stands_by():
            assert "old" not in installation.catalog()
            return "another operator leads" in first.output

        soon(stands_by)
        assert (leads(installation, first), leads(installation, second)) == (False, True)


@contextmanager
def replica(installation, operator, redis_url):
    port, health_port = free_ports(2)
    key_files = {name: installation.folder / f"{name}-key" for name in ("admin", "catalog")}
    for name, file in key_files.items():
        file.write_text(installation.system.secret(f"cairn-{name}-key", "key"))
    flags = [f"--port={port}", f"--health-port={health_port}", f"--operator-url={operator.url}"]
    command = [sys.executable, "-m", "cairn_router", "--host=127.0.0.1", f"--catalog-key-file={key_files['catalog']}"]
    environment = {"CAIRN_REDIS_URL": redis_url, "CAIRN_ADMIN_KEY_FILE": str(key_files["admin"])}
    with service([*command, *flags], health_port, environment=environment) as router:
        router.wait_for("/readyz")
        yield f"http://127.0.0.1:{port}"


def test_without_redis_a_router_starts_and_learns_of_models_and_revoked_keys(team, installation):
    system, redis_port = installation.system, urlsplit(installation.redis_url).port
    system.apply(*team_documents("a", key_of("a")))
    try:
        with relay(redis_port) as address:
            url = installation.redis_url.replace(f":{redis_port}", f":{address.port}")
            with installation.operator(redis_url=url) as operator:
                soon(lambda: '"name":"a"' in installation.catalog_text())
                address.cut()
                with replica(installation, operator, url) as router:

                    def models():
                        return requests.get(f"{router}/admin/models", headers=bearer(key_of("a")))

                    team.apply(model_deployment("m", engine=LLAMACPP))
                    soon(lambda: [model["name"] for model in models().json()] == ["m"])
                    system.kubectl("delete", "team", "a")
                    soon(lambda: models().status_code == 401)

                    def has_caught_up():
                        assert models().status_code == 401
                        return "m" in installation.catalog()

                    address.target = redis_port
                    soon(has_caught_up)
                for key in ("", system.secret("cairn-admin-key", "key"), installation.metrics_key):
                    assert requests.get(f"{operator.url}/catalog", headers=bearer(key)).status_code == 401
    finally:
        system.kubectl("delete", "team/a", "secret/a-keys", "--ignore-not-found")


def test_a_key_is_revoked_while_redis_takes_no_writes_and_stays_so_once_the_operator_is_gone(installation):
    system = installation.system
    system.apply(*team_documents("a", key_of("a")))
    try:
        with redis_server() as url, redis.Redis.from_url(url) as client, ExitStack() as operators:
            operator = operators.enter_context(installation.operator(redis_url=url))
            with replica(installation, operator, url) as router:

                def status():
                    return requests.get(f"{router}/admin/models", headers=bearer(key_of("a"))).status_code

                soon(lambda: status() == 200)
                client.config_set("min-replicas-to-write", 1)
                system.kubectl("delete", "team", "a")
                soon(lambda: status() == 401)
                operators.close()
                time.sleep(3)
                assert b'"name":"a"' in client.get("cairn:v1:catalog")
                assert status() == 401
    finally:
        system.kubectl("delete", "team/a", "secret/a-keys", "--ignore-not-found")
