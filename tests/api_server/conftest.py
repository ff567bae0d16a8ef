"""A real API server, controllers and scheduler, where no pod runs, and the operator with the chart's permissions."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import redis
import yaml

from cairn_cli.processes import free_ports
from tests.rigs.kube import CHART, Namespace, restricted_namespace, run, scratch_namespace
from tests.rigs.services import ROOT, redis_server, service


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    state = tmp_path_factory.mktemp("control-plane") / "state"
    script = [str(ROOT / "tests/rigs/cluster/control-plane.sh"), os.environ["CAIRN_TEST_RIG"]]
    api_port, etcd_port = free_ports(2)
    settings = {"RIG_STATE": state, "API_PORT": api_port, "ETCD_PORT": etcd_port, "KUBECACHEDIR": state / "cache"}
    with pytest.MonkeyPatch.context() as environment:
        for name, value in (settings | {"KUBECONFIG": state / "admin.kubeconfig"}).items():
            environment.setenv(name, str(value))
        try:
            run(*script, "up")
            system = restricted_namespace("cairn")
            run("helm", "install", "cairn", CHART, "--namespace=cairn")
            system.kubectl("wait", "--for=condition=Established", "crd", "--all")
            yield system
        finally:
            run(*script, "down")


@dataclass
class Installation:
    system: Namespace
    kubeconfig: Path
    redis_url: str

    @contextmanager
    def operator(self, *flags, redis_url=None):
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": self.system.kubectl("create", "token", "cairn-operator").strip()}
        self.kubeconfig.write_text(yaml.safe_dump(config))
        [port] = free_ports(1)
        command = [sys.executable, "-m", "cairn_operator", "--host=127.0.0.1", f"--health-port={port}", *flags]
        environment = {"KUBECONFIG": str(self.kubeconfig), "CAIRN_REDIS_URL": redis_url or self.redis_url}
        with service([*command, "--admin-key-secret=cairn-admin-key"], port, environment=environment) as operator:
            try:
                yield operator.wait_for("/healthz")
            finally:
                print(operator.output[-5000:])
            assert "Traceback" not in operator.output

    def catalog_text(self):
        with redis.Redis.from_url(self.redis_url, decode_responses=True) as client:
            return client.get("cairn:v1:catalog") or '{"deployments": [], "teams": []}'

    def catalog(self):
        """By served name."""
        return {deployment["model"]: deployment for deployment in json.loads(self.catalog_text())["deployments"]}


@pytest.fixture(scope="session")
def installation(api_server, tmp_path_factory):
    with redis_server() as url:
        yield Installation(api_server, tmp_path_factory.mktemp("operator") / "kubeconfig", url)


@pytest.fixture
def team(api_server):
    with scratch_namespace() as namespace:
        yield namespace


@pytest.fixture
def operator(installation):
    with installation.operator() as running:
        yield running
