"""Real vLLM servers, started from the command line and environment that the operator puts in a pod."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from cairn_cli.processes import free_ports
from cairn_crds.model_deployment import ModelDeployment
from cairn_engines.wire import TOKEN_VARIABLE, bearer
from tests.rigs.pod_process import TOKEN, pod_process
from tests.rigs.services import Service, cairn_route, manifest, service
from tests.rigs.templates import vendor_templates

BIN = Path(__file__).parent / "bin"
MODELS = Path(subprocess.check_output([BIN / "vllm", "home"], text=True).strip(), "models")
STARTUP_S = 900
UNIT = 32
_DEV_MODE = [{"name": "VLLM_SERVER_DEV_MODE", "value": "1"}]  # for /reset_prefix_cache
# Layers, keys and values, heads, their size, and float32.
_SMALL_BYTES_PER_TOKEN = 4 * 2 * 3 * 64 * 4

_ENGINES = {
    "dense": {
        "args": [
            "--enforce-eager",
            "--dtype=float32",  # On a CPU, it prefills several times faster than bfloat16.
            f"--block-size={UNIT}",
            "--structured-outputs-config.enable_in_reasoning=true",
        ]
    },
    "hybrid": {"args": ["--enforce-eager", "--dtype=float32", "--skip-mm-profiling"], "prefixMatchUnit": UNIT},
}
_ENGINES["sliding"] = _ENGINES["dense"]


def vllm_manifest(kind, **spec):
    """One prefill and one decode worker, with the Qwen3.6 template."""
    model = {"source": f"file://{MODELS / kind}", "chatTemplate": vendor_templates()["qwen3_6"]}
    model["contextLength"] = 8192 if kind == "dense" else 16384
    engine = {"type": "vllm", "toolCallParser": "qwen3_coder", "reasoningParser": "qwen3", **_ENGINES[kind]}
    engine["env"] = _DEV_MODE
    pools = {"prefill": {"replicas": 1}, "decode": {"replicas": 1}}
    return manifest(model=model, engine=engine, **pools | spec)


def small_cache_manifest(cache_tokens):
    """Four layers of the dense model, with random weights and its own template. It computes 1,000 tokens a second."""
    flags = [*_ENGINES["dense"]["args"][:3], "--load-format=dummy", '--hf-overrides={"num_hidden_layers":4}']
    flags.append(f"--kv-cache-memory-bytes={cache_tokens * _SMALL_BYTES_PER_TOKEN}")
    model = {"source": f"file://{MODELS / 'dense'}", "contextLength": 8192}
    return manifest(model=model, engine={"type": "vllm", "args": flags, "env": _DEV_MODE}, decode={"replicas": 1})


@dataclass
class Server:
    service: Service
    own_tokens: int = 0

    @property
    def url(self):
        return self.service.url

    def metric(self, name, label=""):
        lines = requests.get(f"{self.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{") and label in line)

    def computed(self):
        return round(self.metric("prompt_tokens_by_source_total", "local_compute")) - self.own_tokens

    def received(self):
        return round(self.metric("prompt_tokens_by_source_total", "external_kv_transfer"))

    def post(self, path, body=None):
        return requests.post(self.url + path, json=body, headers=bearer(TOKEN))

    def finish_step(self):
        """Metrics change only between steps, and on a CPU a step can take many seconds."""
        assert self.post("/v1/completions", {"prompt": [0], "max_tokens": 1}).ok
        self.own_tokens += 1

    def signal(self, number):
        """To every process of it."""
        with suppress(ProcessLookupError):
            os.killpg(self.service.process.pid, number)


@contextmanager
def server_of(deployment, role, token=TOKEN, amend=list, port=None):
    """It is not yet ready."""
    free_port, nixl_port = free_ports(2)
    port = port or free_port
    command, environment = pod_process(deployment, role, token)
    command[command.index("vllm")] = str(BIN / "vllm")
    command = amend([f"--port={port}" if word.startswith("--port=") else word for word in command])
    environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(nixl_port)
    with service(["setsid", *command], port, environment=environment) as started:
        server = Server(started)
        try:
            yield server
        finally:
            print(
                *[line for line in started.output.splitlines() if "EngineCore" in line and " ERROR " in line], sep="\n"
            )
            server.signal(signal.SIGKILL)


def vllm_servers(kind, *roles, **options):
    return servers_of(vllm_manifest(kind), *roles, **options)


@contextmanager
def servers_of(resource, *roles, token=TOKEN, amend=lambda arguments: arguments):
    deployment = ModelDeployment.model_validate(resource)
    with ExitStack() as stack:
        servers = [stack.enter_context(server_of(deployment, role, token, amend)) for role in roles]
        for server in servers:
            server.service.wait_for("/health", STARTUP_S)
        yield servers


def settled(*servers):
    """The prompt tokens that they have computed, once they have been idle for longer than any job is put off."""

    def state():
        for server in servers:
            server.finish_step()
        return sum(server.computed() for server in servers), any(one.metric("kv_cache_usage_perc") for one in servers)

    while True:
        before = state()
        time.sleep(1.5)
        if state() == before == (before[0], False):
            return before[0]


def runs_a_job(router):
    redis = router.redis()
    return any("running" in (redis.get(key) or "") for key in redis.scan_iter("*:trail-job:*"))


def route_over(decodes, prefills=(), *flags):
    """The servers may be proxies too."""
    pool = [word for server in prefills for word in ("--prefill", server.url)]
    return cairn_route([server.url for server in decodes], *pool, *flags, environment={TOKEN_VARIABLE: TOKEN})
