"""One installation of the chart, with no values, under the restricted Pod Security level."""

import os
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

from tests.rigs.agent import sdk, steering
from tests.rigs.kube import (
    CHART,
    GPU,
    Namespace,
    model_deployment,
    resource,
    restricted_namespace,
    run,
    scratch_namespace,
    set_gpus,
    soon,
)
from tests.rigs.scripted_model import scripted_model


@dataclass(frozen=True)
class Cairn:
    system: Namespace
    url: str
    key: str

    def get(self, path):
        return requests.get(self.url + path, headers={"authorization": f"Bearer {self.key}"}, timeout=10)

    def workers(self, **wanted):
        return [worker for worker in self.get("/admin/workers").json() if wanted.items() <= worker.items()]

    def ask(self, model="scripted", **options):
        completions = sdk(self.url, self.key).chat.completions.with_raw_response
        messages = [{"role": "user", "content": "Hello"}]
        return completions.create(model=model, messages=messages, **steering(call=False), **options)

    def upgrade(self, *flags):
        run("helm", "upgrade", "--install", "cairn", CHART, "--namespace", self.system.name, "--wait", *flags)

    def rolled_out(self, component):
        self.system.kubectl("rollout", "status", f"deployment/cairn-{component}", "--timeout=180s")
        wanted = self.system.get("deployment", f"cairn-{component}")["spec"]["replicas"]
        soon(lambda: len(self.system.list("pods", f"app.kubernetes.io/component={component}")) == wanted)


@pytest.fixture(scope="session")
def cairn():
    system = restricted_namespace("cairn")
    Cairn(system, "", "").upgrade()
    service = system.get("service", "cairn")["spec"]
    url = f"http://{service['clusterIP']}"
    if port := os.environ.get("CAIRN_TEST_NODE_PORT"):
        # From outside kind, only a node port reaches the routers.
        ports = [{"port": 80, "targetPort": "http", "nodePort": int(port)}]
        system.apply(
            resource("Service", "door", spec={"type": "NodePort", "selector": service["selector"], "ports": ports})
        )
        url = f"http://127.0.0.1:{port}"
    installed = Cairn(system, url, system.secret("cairn-admin-key", "key"))

    def answers():
        try:
            return installed.get("/v1/models").ok
        except requests.ConnectionError:
            return False

    soon(answers)
    return installed


@pytest.fixture(scope="session")
def node():
    [name] = run("kubectl", "get", "nodes", "--output=name").split()
    return name.removeprefix("node/")


@pytest.fixture
def gpus(node):
    """Makes the node a Blackwell node with so many GPUs."""

    def give(count):
        set_gpus(node, count)
        run("kubectl", "label", "--overwrite", "node", node, f"{GPU}.family=blackwell")

    yield give
    set_gpus(node, 0)
    run("kubectl", "label", "node", node, f"{GPU}.family-")


@dataclass(frozen=True)
class Team(Namespace):
    node: str

    @property
    def node_address(self):
        """Where pods reach a server that a test has started."""
        return next(one["address"] for one in self.get("node", self.node)["status"]["addresses"] if "IP" in one["type"])

    def volume(self, storage_class="", size="1Gi", folder=None):
        """Returns a new volume's name and its folder, which is a new one unless it is given."""
        if folder is None:
            folder = Path(tempfile.mkdtemp(dir=os.environ["CAIRN_TEST_VOLUMES"]))
            folder.chmod(0o777)
        here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [self.node]}]}
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": storage_class,
            "capacity": {"storage": size},
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        self.apply(resource("PersistentVolume", name := f"test-{uuid.uuid4().hex[:8]}", spec=spec))
        return name, folder

    def claim(self, name, folder=None):
        """Returns the folder behind a new claim."""
        volume, folder = self.volume(folder=folder)
        spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "", "volumeName": volume}
        spec["resources"] = {"requests": {"storage": "1Gi"}}
        self.apply(resource("PersistentVolumeClaim", name, spec=spec))
        return folder

    def deploy(self, name="scripted", **spec):
        """The scripted model, from the claim `models`."""
        model = {"source": "pvc://models/scripted.gguf", "contextLength": 16384} | spec.pop("model", {})
        engine = {"type": "llamacpp"} | spec.pop("engine", {})
        self.apply(model_deployment(name, model=model, engine=engine, **spec))

    def ready(self, name="scripted", timeout_s=180):
        try:
            self.kubectl("wait", "--for=condition=Ready", f"mdep/{name}", f"--timeout={timeout_s}s")
        except Exception as error:
            raise AssertionError(self.kubectl("describe", "mdep,pods")) from error


@pytest.fixture
def team(cairn, node):
    with scratch_namespace() as namespace:
        team = Team(namespace.name, node)
        shutil.copyfile(scripted_model().path, team.claim("models") / "scripted.gguf")
        yield team
    soon(lambda: not cairn.get("/v1/models").json()["data"])
