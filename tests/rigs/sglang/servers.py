"""Real SGLang servers, started from the command line and environment that the operator puts in a pod."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from cairn_cli.processes import free_ports
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.wire import TOKEN_VARIABLE, bearer
from tests.rigs.pod_process import TOKEN, pod_process
from tests.rigs.script import ADDED
from tests.rigs.services import Service, cairn_route, manifest, service
from tests.rigs.templates import CACHE, vendor_templates

BIN = Path(__file__).parent / "bin"
SGLANG = BIN / "sglang"
MODELS = CACHE / "sglang" / "models"
VOCABULARY = 49152 + len(ADDED)
STARTUP_S = 900
UNITS = {"dense": 1, "hybrid": 64}


def sglang_manifest(kind, *args, paired=True):
    """The scripted models get the Qwen3.6 template."""
    model, engine = {"source": f"file://{MODELS / kind}", "contextLength": 8192}, {"type": "sglang", "args": [*args]}
    if kind != "smollm2":
        model |= {"chatTemplate": vendor_templates()["qwen3_6"], "contextLength": 16384}
        engine |= {"toolCallParser": "qwen3_coder", "reasoningParser": "qwen3"}
    engine["args"] += ["--max-mamba-cache-size=256"] * (kind == "hybrid")
    return manifest(model=model, engine=engine, decode={"replicas": 1}, **({"prefill": {}} if paired else {}))


@dataclass
class Server:
    service: Service
    bootstrap_port: int

    @property
    def url(self):
        return self.service.url

    def post(self, path, body=None):
        return requests.post(self.url + path, json=body, headers=bearer(TOKEN))

    def loads(self):
        return requests.get(f"{self.url}/v1/loads", headers=bearer(TOKEN)).json()["loads"]

    def computed(self):
        return sum(load["total_prefill_uncached_tokens"] for load in self.loads())

    def open_requests(self):
        """Those that run, and those in any queue."""
        counts = (
            {name: load[name] for name in ("num_running_reqs", "num_waiting_reqs")} | load.get("disaggregation", {})
            for load in self.loads()
        )
        return sum(count for each in counts for name, count in each.items() if name.endswith("_reqs"))

    def signal(self, number):
        """To every process of it."""
        with suppress(ProcessLookupError):
            os.killpg(self.service.process.pid, number)


@contextmanager
def _server(deployment, role, token):
    port, bootstrap_port = free_ports(2)
    with tempfile.TemporaryDirectory() as folder:
        command, environment = pod_process(deployment, role, token, Path(folder))
        # The last of a flag counts.
        command = [word for word in command[1:] if word != "--api-key="]
        command += [f"--port={port}", f"--disaggregation-bootstrap-port={bootstrap_port}"]
        with service(["setsid", SGLANG, *command], port, environment=environment) as started:
            server = Server(started, bootstrap_port)
            try:
                yield server
            finally:
                server.signal(signal.SIGKILL)


@contextmanager
def servers_of(resource, *roles, token=TOKEN):
    deployment = ModelDeployment.model_validate(resource)
    with ExitStack() as stack:
        servers = [stack.enter_context(_server(deployment, role, token)) for role in roles or deployment.spec.roles]
        for server in servers:
            server.service.wait_for("/ready", STARTUP_S)
        yield servers


def settled(*servers):
    """The prompt tokens that they have computed, once they have been idle for longer than any job is put off."""

    def state():
        return sum(server.computed() for server in servers), sum(server.open_requests() for server in servers)

    while True:
        before = state()
        time.sleep(1.5)
        if state() == before == (before[0], 0):
            return before[0]


def route_over(servers, *flags):
    """No flag says which server has which role."""
    return cairn_route([server.url for server in servers], *flags, environment={TOKEN_VARIABLE: TOKEN})
