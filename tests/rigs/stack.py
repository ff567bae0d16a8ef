"""What a cluster runs, as local processes that a test can stop one by one: workers, router replicas and Redis."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import redis
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from cairn_cli.local_deployment import read_resources
from cairn_cli.machine import PYTHON, Machine
from cairn_cli.processes import Program, free_ports
from cairn_cli.redis_server import local_redis
from cairn_engines.wire import bearer
from cairn_store.catalog import Catalog, Deployment
from cairn_store.connection import URL_VARIABLE
from tests.rigs.services import answers, eventually

TOKEN = "the-deployment-s-token"


class Part:
    def __init__(self, program):
        self.program, self.name, self.url = program, program.name, f"http://127.0.0.1:{program.port}"
        self.kind, self.health_url = program.name.partition("-")[0], self.url
        self.killed = []
        """Its processes that `kill` has ended, or is ending."""
        self.start()

    def start(self):
        with self.program.log_path.open("ab") as log:
            environment = os.environ | dict(self.program.environment)
            self.process = psutil.Popen(self.program.command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def kill(self):
        self.killed.append(self.process)
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def listens(self):
        assert self.process.poll() is None, self.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.program.port)) == 0

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def output(self):
        return self.program.log_path.read_text()

    def gauges(self, name):
        """One metric's values, by their `worker` label."""
        page = requests.get(f"{self.health_url}/metrics", headers=bearer(TOKEN), timeout=30).text
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return {sample.labels.get("worker"): sample.value for sample in samples if sample.name == name}


class Stack:
    def __init__(self, folder):
        self.folder, self.routers, self.workers, self.entries = folder, [], {}, {}
        local = local_redis(folder, *free_ports(1), durable=False)
        self.redis, self.redis_url = Part(local.program), local.url
        self.client = redis.Redis.from_url(local.url, socket_timeout=1, decode_responses=True)
        self.resource, self.teams = None, ()

    @property
    def parts(self):
        return [*self.routers, *self.workers.values(), self.redis]

    @property
    def url(self):
        return self.routers[0].url

    def add_router(self, redis_url=None):
        port, health_port = free_ports(2)
        flags = ["--host=127.0.0.1", f"--port={port}", f"--health-port={health_port}", "--no-auth"]
        name, environment = f"router-{len(self.routers)}", {URL_VARIABLE: redis_url or self.redis_url}
        program = Program(name, [*PYTHON, "cairn_router", *flags], port, self.folder / f"{name}.log", environment)
        self.routers.append(router := Part(program))
        router.health_url = f"http://127.0.0.1:{health_port}"
        return router

    def deploy(self, *documents):
        """Starts the workers of a ModelDeployment, beside those of any earlier revision."""
        (self.folder / "manifest.yaml").write_text(yaml.safe_dump_all(documents))
        [local], self.teams = read_resources(self.folder / "manifest.yaml")
        spec, weights = local.resource.spec, local.fetch_weights()
        roles = [role for role in spec.roles for _ in range(spec.replicas(role))]
        machine = Machine(self.folder, max(len(roles), os.cpu_count()))  # One thread each.
        for role in roles:
            name = f"{role}-{sum(name.startswith(role) for name in self.workers)}"
            program, [self.entries[name]] = machine.worker(local, weights, name, role, TOKEN)
            self.workers[name] = Part(replace(program, command=[*program.command, f"--drain-s={spec.rollout.drain_s}"]))
        self.resource = local.resource

    def drain(self, name):
        """As Kubernetes and the operator do it, but with SIGTERM as soon as the routers know."""
        self.entries[name] = msgspec.structs.replace(self.entries[name], state="draining")
        eventually(lambda: all(self.seen_by(router)[name]["state"] == "draining" for router in self.routers))
        self.workers[name].process.terminate()

    def remove(self, name):
        del self.entries[name]
        eventually(lambda: all(name not in self.seen_by(router) for router in self.routers))

    def seen_by(self, router):
        return {worker["name"]: worker for worker in requests.get(f"{router.url}/admin/workers", timeout=30).json()}

    def is_whole(self):
        def sees_all(router):
            workers = self.seen_by(router) if answers(f"{router.health_url}/readyz") else {}
            return workers.keys() == self.entries.keys() and all(worker["ready"] for worker in workers.values())

        with suppress(redis.RedisError):
            return self.client.exists("cairn:v1:catalog") and all(map(sees_all, self.routers))

    def keep_published(self, done):
        while not done.wait(0.2):
            entry = Deployment.of(self.resource, self.resource.served_names, list(self.entries.values()), TOKEN)
            with suppress(redis.RedisError):
                self.client.set("cairn:v1:catalog", msgspec.json.encode(Catalog((entry,), tuple(self.teams))))


@contextmanager
def stack(*documents, routers=1):
    with tempfile.TemporaryDirectory(prefix="cairn-test-") as folder:
        running, done = Stack(Path(folder)), threading.Event()
        try:
            running.deploy(*documents)
            threading.Thread(target=running.keep_published, args=(done,)).start()
            for _ in range(routers):
                running.add_router()
            eventually(running.is_whole, 180)
            yield running
        except Exception as error:
            for part in running.parts:
                lines = [line for line in part.output.splitlines() if '"request ended"' not in line]
                error.add_note("\n  ".join([f"{part.name}, with the exit code {part.process.poll()}:", *lines[-8:]]))
            raise
        finally:
            done.set()
            for part in running.parts:
                part.kill()
