"""Local processes that are restarted when they die, and never outlive the command."""

import asyncio
import ctypes
import logging
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import click
import uvloop

log = logging.getLogger(__name__)

# -P keeps the current folder off the import path, where a user's file could hide one of our modules.
PYTHON = (sys.executable, "-P", "-m")

_POLL_S = 0.05
_STOP_S = 5
_MAX_BACKOFF_S = 10
_PR_SET_PDEATHSIG = 1
_PORTS = range(20000, 32000)

Job = Coroutine[None, None, None]


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    port: int | None = None
    """The program has started once this loopback port answers or, with none, unless it soon exits with an error.
    A failed start fails the whole command."""
    log_path: Path | None = None
    """None for this command's own output."""
    environment: Mapping[str, str] = field(default_factory=dict)
    inherits: tuple[int, ...] = ()
    error_lines: str = ""
    """A pattern that picks the errors out of the program's log."""
    has_children: bool = False


def free_ports(count: int) -> list[int]:
    """Ports below the ephemeral range, so that the kernel gives none away before its owner has bound it."""
    return list(islice(filter(_is_free, random.sample(_PORTS, len(_PORTS))), count))


def run_until_signalled(programs: Iterable[Program | Job], *jobs: Job) -> None:
    """Returns after a signal, and raises the first failure. Either way, every process has ended."""

    async def run() -> None:
        in_order = (_supervise(one) if isinstance(one, Program) else one for one in (*programs, *jobs))
        tasks = [asyncio.create_task(job) for job in in_order]
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP stays ignored.
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        endings = (signalled.wait(), asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
        await asyncio.wait([asyncio.create_task(end) for end in endings], return_when=asyncio.FIRST_COMPLETED)
        # The last to start ends first, so that nothing sees what it depends on go.
        for task in reversed(tasks):
            task.cancel()
            await asyncio.wait([task])
        for task in tasks:
            if not task.cancelled():
                task.result()

    uvloop.run(run())


async def started(port: int) -> None:
    while not _is_listening(port):
        await asyncio.sleep(_POLL_S)


async def _supervise(program: Program) -> None:
    if program.log_path:
        program.log_path.write_bytes(b"")
    has_started = False
    backoff_s = 0.0
    while True:
        spawned_at = time.monotonic()
        process = _spawn(program)
        try:
            while process.poll() is None:
                has_started = has_started or (program.port is not None and _is_listening(program.port))
                await asyncio.sleep(_POLL_S)
        finally:
            await _stop(process)
        code = process.returncode
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        lasted = time.monotonic() - spawned_at > _MAX_BACKOFF_S
        has_started = has_started or (program.port is None and (lasted or code <= 0))
        if not has_started:
            raise click.ClickException(f"{program.name} {ending} while starting.{_first_errors(program)}")
        backoff_s = 0.1 if lasted else min(_MAX_BACKOFF_S, 2 * backoff_s + 0.1)
        log.warning("%s %s, and is being restarted.", program.name, ending)
        await asyncio.sleep(backoff_s)


def _spawn(program: Program) -> subprocess.Popen[bytes]:
    # Looked up here, because the child of a threaded process may do very little before it executes.
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    last_signal = signal.SIGTERM if program.has_children else signal.SIGKILL
    with ExitStack() as stack:
        output = stack.enter_context(program.log_path.open("ab")) if program.log_path else None
        return subprocess.Popen(
            program.command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **program.environment},
            pass_fds=program.inherits,
            # Ctrl-C reaches only this command, which ends the rest in order. If it is killed, the kernel ends them.
            process_group=0,
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, last_signal)) if prctl else None,
        )


async def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    deadline = time.monotonic() + _STOP_S
    try:
        while process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def _first_errors(program: Program) -> str:
    """A log's first errors name the cause. The later ones only follow from it."""
    if program.log_path is None:
        return ""
    lines = program.log_path.read_text(errors="replace").splitlines()
    errors = [line for line in lines if re.search(program.error_lines, line)] or lines[-3:]
    return "".join(f"\n  {line[:300]}" for line in errors[:3]) + f"\nThe whole log is {program.log_path}."
