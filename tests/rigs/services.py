"""Real processes for tests and benchmarks: Cairn's commands, stock llama.cpp and Redis, all on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import redis
import requests
import yaml
from pydantic.alias_generators import to_camel

from cairn_cli.processes import free_ports
from cairn_cli.redis_server import local_redis
from tests.rigs.scripted_model import scripted_model

ROOT = Path(__file__).parents[2]
CAIRN = [sys.executable, "-m", "cairn_cli"]


def eventually(condition, timeout_s=60, every_s=0.05):
    """The condition's first true value. The limit is only there to end a test that has hung."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(every_s)
    return value


def answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@dataclass
class Service:
    process: psutil.Popen
    url: str
    folder: Path

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def wait_for(self, path, timeout_s=180):
        try:
            eventually(lambda: self.process.poll() is not None or answers(self.url + path), timeout_s)
        except AssertionError as error:
            logs = "".join(f"{log.name}:\n{log.read_text()}" for log in self.folder.glob("state/*/*.log"))
            raise AssertionError(f"{path} never answered:\n{self.output}\n{logs}") from error
        assert self.process.poll() is None, self.output
        return self

    def child(self, word):
        """The process that this one started with this word in its command line."""
        for child in self.process.children():
            with suppress(psutil.Error):
                if word in " ".join(child.cmdline()):
                    return child
        return None

    @property
    def admin_key(self):
        return (self.folder / "state/admin-key").read_text().strip()

    def workers(self):
        return requests.get(f"{self.url}/admin/workers", headers={"x-api-key": self.admin_key}).json()

    def redis(self):
        """The Redis that this command started."""
        [config] = self.folder.glob("state/port-*/redis.conf")
        settings = dict(line.split(" ", 1) for line in config.read_text().splitlines())
        return redis.Redis(port=int(settings["port"]), password=settings["requirepass"], decode_responses=True)

    @property
    def worker_token(self):
        """Stock servers, under `cairn route`, have none."""
        if "up" not in self.process.cmdline():
            return ""
        return json.loads(self.redis().get("cairn:v1:catalog"))["deployments"][0]["token"]


@contextmanager
def service(command, port, folder=None, environment=None, cwd=ROOT):
    with ExitStack() as stack:
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="cairn-test-")))
        words = [str(word).replace("{folder}", str(folder)) for word in command]
        with (folder / "output").open("w") as output:
            process = psutil.Popen(words, stdout=output, stderr=output, cwd=cwd, env=os.environ | (environment or {}))
        try:
            yield Service(process, f"http://127.0.0.1:{port}", folder)
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(30)
                except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.kill()
                    raise


def manifest(name="scripted", **spec):
    """The scripted model on two decode workers, unless `spec` says otherwise."""
    model = {"source": f"file://{scripted_model().path}", "contextLength": 16384} | spec.pop("model", {})
    spec = {"model": model, "engine": {"type": "llamacpp"}, "decode": {"replicas": 2}} | spec
    head = {"apiVersion": "serving.cairn.dev/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": name}}
    return head | {"spec": spec}


def key_of(name):
    """A key that is long and varied enough to count."""
    return f"the-key-of-the-team-{name}"


def team(name, *keys, models=("*",), **limits):
    """Its Secret and itself: `cairn_up(manifest(), *team("a", key_of("a")))`. Limits are in camelCase or snake_case."""
    values = {f"key-{n}": key for n, key in enumerate(keys)}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"{name}-keys"}, "stringData": values}
    limits = {to_camel(limit): value for limit, value in limits.items()}
    spec = {"keysSecretRef": {"name": f"{name}-keys"}, "models": list(models), "limits": limits}
    head = {"apiVersion": "serving.cairn.dev/v1alpha1", "kind": "Team", "metadata": {"name": name}}
    return [secret, head | {"spec": spec}]


@contextmanager
def cairn(*arguments, port=None, folder=None, environment=None):
    port = port or free_ports(1)[0]
    command = [*CAIRN, *arguments, "--port", port, "--state-dir", "{folder}/state"]
    with service(command, port, folder, environment) as started:
        yield started


@contextmanager
def cairn_up(*documents, flags=(), ready=True, **options):
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump_all(documents, file)
        file.flush()
        with cairn("up", file.name, *flags, **options) as up:
            yield up.wait_for("/readyz") if ready else up


@contextmanager
def cairn_route(urls, *flags, **options):
    with cairn("route", *(word for url in urls for word in ("--worker", url)), *flags, **options) as route:
        yield route.wait_for("/readyz")


def stock_servers(count, *flags, gguf=None):
    return stock_servers_with([flags] * count, gguf)


@contextmanager
def stock_servers_with(flags_of_each, gguf=None):
    with ExitStack() as stack:
        program = [sys.executable, "-m", "tests.rigs.stock_llamacpp", gguf or scripted_model().path]
        starts = zip(free_ports(len(flags_of_each)), flags_of_each, strict=True)
        servers = [stack.enter_context(service([*program, port, *flags], port)) for port, flags in starts]
        yield [server.wait_for("/health") for server in servers]


@contextmanager
def redis_server():
    """Yields its URL."""
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        local = local_redis(Path(folder), port, durable=False)
        with service(local.program.command, port, folder), redis.Redis.from_url(local.url) as client:

            def pings():
                with suppress(redis.ConnectionError):
                    return client.ping()

            eventually(pings)
            yield local.url
