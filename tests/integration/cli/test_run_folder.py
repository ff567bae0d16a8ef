"""What a start does with the snapshots of other runs in its state folder."""

import socket
from contextlib import suppress

import click
import pytest
import yaml

from cairn_cli.processes import free_ports
from cairn_cli.run_folder import claimed
from tests.integration.cli.test_commands import alive
from tests.rigs.agent import sdk
from tests.rigs.services import cairn, eventually, manifest


def run_folder(state, port):
    folder = state / f"port-{port}"
    (folder / "snapshots/m-decode-0").mkdir(parents=True, exist_ok=True)
    for name in ("snapshots/m-decode-0/a.snapshot", "redis.conf", "redis.rdb"):
        (folder / name).write_text("data")
    return folder


def taken(port):
    with suppress(OSError):
        return socket.create_server(("127.0.0.1", port))


def start(state):
    with claimed(run_folder(state, 0)):
        assert not (state / "port-0/snapshots").exists()


def test_snapshots_go_only_where_a_lock_is_left_that_nobody_holds(tmp_path):
    killed, unknown = run_folder(tmp_path, 1), run_folder(tmp_path, 2)
    (killed / "run.lock").touch()
    start(tmp_path)
    assert [(folder / "snapshots").exists() for folder in (killed, unknown)] == [False, True]
    assert (killed / "redis.rdb").read_text() == "data"


def test_a_run_that_holds_its_lock_is_live_wherever_its_port_is(tmp_path):
    folder = run_folder(tmp_path, 1)
    with claimed(folder):
        run_folder(tmp_path, 1)
        start(tmp_path)
        with pytest.raises(click.ClickException, match="Another `cairn up` is using"), claimed(folder):
            pass
        assert (folder / "snapshots").exists()


@pytest.mark.slow
def test_the_snapshots_of_a_killed_run_go_though_another_program_has_taken_its_port(tmp_path):
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(manifest(decode={"replicas": 1})))
    first, second = free_ports(2)
    snapshots = tmp_path / f"state/port-{first}/snapshots"
    with cairn("up", tmp_path / "m.yaml", port=first, folder=tmp_path) as up:
        messages = [{"role": "user", "content": "Go on. " * 200}]
        sdk(up.wait_for("/readyz").url).chat.completions.create(model="scripted", messages=messages, max_tokens=4)
        eventually(lambda: list(snapshots.rglob("*.snapshot")))
        children = up.process.children()
        up.process.kill()
        eventually(lambda: not alive(children))
    with (
        eventually(lambda: taken(first)),  # On a busy machine, a killed run's port can stay open for a moment.
        cairn("up", tmp_path / "m.yaml", port=second, folder=tmp_path) as up,
    ):
        up.wait_for("/healthz")
        assert not snapshots.exists()
