"""Launchers with real Ray, in a network namespace that has only loopback: Ray listens on every interface."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from cairn_engines.runtime import HEAD_HOST, NODE_RANK
from cairn_engines.wire import TOKEN_VARIABLE
from cairn_worker.launcher.ray_node import HEAD_PORT
from tests.rigs.services import ROOT, eventually

pytestmark = pytest.mark.slow

PORT, ENGINE_PORT = 8001, 8000
# Ordinals 2 and 3 are a pool's second worker. Ray replaces 127.0.0.1 with an address of its own choice.
HEAD, MEMBER = 2, 3
PEERS = "127.0.0.{}"

HOLD_NETWORK = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
print("up", flush=True)
sys.stdin.read()
"""
NAME_HOST = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"
FETCH = """
import http.client, sys
authority, path, body = sys.argv[1:]
connection = http.client.HTTPConnection(authority, timeout=60)
connection.request("POST" if body else "GET", path, body or None)
response = connection.getresponse()
print(response.status, response.read().decode(), end="")
"""


@dataclass
class Launcher:
    process: subprocess.Popen
    home: Path

    @property
    def output(self):
        return (self.home / "output").read_text()

    def ending(self):
        """Its exit code, and the cause that it logged."""
        code = self.process.wait(90)
        [line] = [line for line in self.output.splitlines() if "the worker has stopped: " in line]
        return code, line.partition("the worker has stopped: ")[2]

    def processes(self):
        """All that descend from it, orphans included: they share its working directory."""
        found = psutil.process_iter(["cwd"])
        return [process for process in found if process.info["cwd"] == str(self.home)]

    def process_with(self, word):
        [process] = [p for p in self.processes() if p.pid != self.process.pid and word in " ".join(p.cmdline()[:2])]
        return process


class Pool:
    def __init__(self, stack, network):
        self._stack = stack
        self._latest = {}
        self._enter = ["nsenter", f"--target={network.pid}", "--user", "--net", "--preserve-credentials"]

    def start(self, ordinal, *, token="right", nodes=2, peers=PEERS, engine=None, flags=()):
        # Not under tmp_path, which is too long for Ray's sockets.
        home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="pod-")))
        address = PEERS.format(ordinal)
        engine = engine or [sys.executable, ROOT / "tests/rigs/ray_engine.py", "serve", "model", f"--host={address}"]
        command = [
            *(*self._enter, "unshare", "--uts", sys.executable, "-c", NAME_HOST, f"pod-{ordinal}"),
            *(sys.executable, "-m", "cairn_worker.launcher", f"--nodes={nodes}", f"--ordinal={ordinal}"),
            *(f"--peers={peers}", f"--address={address}", f"--port={PORT}", f"--engine-port={ENGINE_PORT}"),
            *(*flags, "--"),
            *(*engine, f"--port={ENGINE_PORT}", "--distributed-executor-backend=ray"),
        ]
        environment = {"PATH": os.environ["PATH"], "HOME": home, "RAY_TMPDIR": home, TOKEN_VARIABLE: token}
        with (home / "output").open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=home, env=environment)
        launcher = self._latest[ordinal] = Launcher(process, home)
        self._stack.callback(self._remove, launcher)
        return launcher

    def fetch(self, ordinal, port, path, body=""):
        """The status and the body, or nothing when there is no answer."""
        command = [*self._enter, sys.executable, "-ISc", FETCH, f"{PEERS.format(ordinal)}:{port}", path, body]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def connect_to_ray(self, head, token):
        """What a Ray program prints when it tries."""
        command = [*self._enter, sys.executable, "-c", f"import ray; ray.init('{PEERS.format(HEAD)}:{HEAD_PORT}')"]
        environment = {"PATH": os.environ["PATH"], "HOME": head.home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        return subprocess.run(command, capture_output=True, text=True, cwd=head.home, env=environment).stderr

    def wait_for(self, ordinal, health):
        process = self._latest[ordinal].process
        eventually(lambda: process.poll() is not None or self.fetch(ordinal, PORT, "/health") == health, timeout_s=90)
        assert process.poll() is None

    def answer(self):
        self.wait_for(HEAD, "200 ready")
        self.wait_for(MEMBER, "200 ready")
        reply = self.fetch(HEAD, ENGINE_PORT, "/v1/chat/completions", "{}")
        return json.loads(reply.removeprefix("200 "))["choices"][0]["message"]["content"]

    def _remove(self, launcher):
        for process in launcher.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.process.wait()
        eventually(lambda: not launcher.processes())
        print(launcher.output)


@pytest.fixture
def pool():
    unshare = ["unshare", "--map-root-user", "--net"]
    assert subprocess.run([*unshare, "true"]).returncode == 0, "these tests need user and network namespaces"
    command = [*unshare, sys.executable, "-c", HOLD_NETWORK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as network, ExitStack() as stack:
        assert network.stdout.readline() == b"up\n"
        yield Pool(stack, network)


def test_the_engine_waits_for_a_member_with_the_token_and_finishes_on_both_nodes(pool):
    head, stranger = pool.start(HEAD), pool.start(MEMBER, token="wrong")
    pool.wait_for(HEAD, "503 waiting for the worker's pods: 1 of 2 have joined")
    pool.wait_for(MEMBER, "503 waiting for the head, 127.0.0.2: it refuses this pod's token")
    stranger.process.terminate()
    assert stranger.ending() == (0, "127.0.0.3 was asked to stop")
    assert "the engine starts" not in head.output
    assert "AuthenticationError" in pool.connect_to_ray(head, token="wrong")

    member = pool.start(MEMBER)
    assert pool.answer() == "pod-2 pod-3"

    member.process.terminate()
    assert member.ending() == head.ending() == (0, "127.0.0.3 was asked to stop, and the engine exited with code 0")
    assert "the engine finished on pod-2 pod-3" in head.output
    assert head.processes() == member.processes() == []


def test_a_killed_member_ends_the_head_and_both_form_a_new_cluster(pool):
    head, member = pool.start(HEAD), pool.start(MEMBER)
    assert pool.answer() == "pod-2 pod-3"
    member.process.kill()
    assert head.ending() == (1, "lost contact with 127.0.0.3")
    assert head.processes() == []
    eventually(lambda: not member.processes())

    member = pool.start(MEMBER)
    pool.wait_for(MEMBER, "503 waiting for the head, 127.0.0.2: it does not answer")
    head = pool.start(HEAD)
    assert pool.answer() == "pod-2 pod-3"

    head.process_with("ray_engine.py").kill()
    assert member.ending() == head.ending() == (1, "the engine was killed by signal 9")
    assert head.processes() == member.processes() == []


def test_a_node_that_leaves_ray_quietly_ends_the_worker(pool):
    head, member = pool.start(HEAD), pool.start(MEMBER)
    assert pool.answer() == "pod-2 pod-3"
    member.process_with("raylet/raylet").terminate()
    for launcher in (head, member):
        code, cause = launcher.ending()
        assert code == 1
        assert cause.startswith(("Ray lost its node at 127.0.0.3", "Ray on 127.0.0.3"))
        assert launcher.processes() == []


def test_a_head_that_falls_silent_ends_its_member(pool):
    head, member = pool.start(HEAD), pool.start(MEMBER)
    eventually(lambda: pool.fetch(MEMBER, PORT, "/health") in ("503 joining Ray on 127.0.0.2", "200 ready"))
    head.process.send_signal(signal.SIGSTOP)
    assert member.ending() == (1, "lost contact with the head, 127.0.0.2")
    assert member.processes() == []


def test_a_head_refuses_the_member_of_another_worker_and_stops_while_it_waits(pool):
    head = pool.start(HEAD)
    # Another name for the head's address, as a stale DNS record is.
    pool.start(MEMBER, peers="127.0.0.0x{}")
    pool.wait_for(MEMBER, "503 waiting for the head, 127.0.0.0x2: its name leads to another worker's head")
    head.process.terminate()
    assert head.ending() == (0, "127.0.0.2 was asked to stop")
    assert head.processes() == []


def test_an_engine_that_cannot_start_is_named(pool):
    head = pool.start(HEAD, nodes=1, engine=["no-such-engine"])
    code, cause = head.ending()
    assert code == 1
    assert "No such file or directory: 'no-such-engine'" in cause
    assert head.processes() == []


JOINS_ITSELF = """
import http.server, pathlib, sys
pathlib.Path("ready").write_text(" ".join(sys.argv[2:4]))
http.server.HTTPServer((sys.argv[1], 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def test_without_ray_every_pod_runs_the_engine_with_its_rank_and_they_end_as_one(pool):
    def start(ordinal):
        engine = [sys.executable, "-c", JOINS_ITSELF, PEERS.format(ordinal), NODE_RANK, f"{HEAD_HOST}:5700"]
        return pool.start(ordinal, engine=engine, flags=["--no-ray", "--engine-path=/ready"])

    head = start(HEAD)
    pool.wait_for(HEAD, "503 waiting for the worker's pods: 1 of 2 have joined")
    member = start(MEMBER)
    pool.wait_for(HEAD, "200 ready")
    told = [eventually(lambda one=one: pool.fetch(one, ENGINE_PORT, "/ready")) for one in (HEAD, MEMBER)]
    assert told == ["200 0 127.0.0.2:5700", "200 1 127.0.0.2:5700"]
    member.process_with("-c").kill()
    assert head.ending() == member.ending() == (1, "the engine on 127.0.0.3 was killed by signal 9")
