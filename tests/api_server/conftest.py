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
from cairn_store.catalog import Deployment
from tests.rigs.kube import CHART, GPU, Namespace, resource, restricted_namespace, run, scratch_namespace, set_gpus
from tests.rigs.prometheus import page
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
    folder: Path
    redis_url: str

    @contextmanager
    def operator(self, *flags, redis_url=None, api_port=None, passes_fail=False):
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"] = {"token": self.system.kubectl("create", "token", "cairn-operator").strip()}
        if api_port:
            config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{api_port}"
        [port] = free_ports(1)
        kubeconfig = self.folder / f"kubeconfig-{port}"
        kubeconfig.write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "cairn_operator", "--host=127.0.0.1", f"--health-port={port}", *flags]
        environment = {"KUBECONFIG": str(kubeconfig), "CAIRN_REDIS_URL": redis_url or self.redis_url}
        secrets = ["--admin-key-secret=cairn-admin-key", "--metrics-key-secret=cairn-metrics-key"]
        with service([*command, *secrets], port, environment=environment) as operator:
            try:
                yield operator.wait_for("/healthz")
            finally:
                print(operator.output[-5000:])
            assert ("Traceback" in operator.output) == passes_fail

    @property
    def metrics_key(self):
        return self.system.secret("cairn-metrics-key", "key")

    def metrics(self, operator):
        return page(operator.url, self.metrics_key)

    def empty_redis(self):
        with redis.Redis.from_url(self.redis_url) as client:
            client.flushall()

    def catalog_text(self):
        with redis.Redis.from_url(self.redis_url, decode_responses=True) as client:
            return client.get("cairn:v1:catalog") or '{"deployments": [], "teams": []}'

    def catalog(self):
        """By served name."""
        return {deployment["model"]: deployment for deployment in json.loads(self.catalog_text())["deployments"]}

    def deployment_id(self, name):
        return Deployment(name, (), self.catalog()[name]["token"]).id


@pytest.fixture(scope="session")
def installation(api_server, tmp_path_factory):
    with redis_server() as url:
        yield Installation(api_server, tmp_path_factory.mktemp("operator"), url)


@pytest.fixture
def team(api_server):
    with scratch_namespace() as namespace:
        yield namespace


@pytest.fixture
def add_node(team):
    def add(name, gpus, **labels):
        node = resource(
            "Node", name, spec={"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}] * bool(gpus)}
        )
        node["metadata"]["labels"] = {f"{GPU}.{label.replace('_', '.')}": value for label, value in labels.items()}
        room = {"cpu": "64", "memory": "512Gi", "pods": "110"}
        team.apply(node | {"status": {"capacity": room, "allocatable": room}})
        set_gpus(name, gpus)
        run("kubectl", "taint", "node", name, "node.kubernetes.io/not-ready-")

    yield add
    run("kubectl", "delete", "nodes", "--all")


@pytest.fixture
def operator(installation):
    with installation.operator() as running:
        yield running
