"""The launcher's processes. It adopts and reaps their orphans, as PID 1 must, so none outlives it. Linux only."""

import asyncio
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_POLL_S = 0.05
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

Process = subprocess.Popen[bytes]


class Children:
    def __init__(self) -> None:
        self._running: dict[int, Process] = {}
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(_PR_SET_CHILD_SUBREAPER, 1)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(self, command: Sequence[str], environment: Mapping[str, str], inherits: Sequence[int] = ()) -> Process:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            env={**os.environ, **environment},
            pass_fds=inherits,
            # Ctrl-C reaches only the launcher, which drains first. If it is killed, the kernel ends its children.
            process_group=0,
            preexec_fn=lambda: self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        self._running[process.pid] = process
        return process

    async def kill(self) -> None:
        while pids := _child_pids():
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(_POLL_S)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if process := self._running.pop(child[0], None):
                    process.returncode = os.waitstatus_to_exitcode(child[1])


async def ended(process: Process) -> str:
    """Waits for the process, and says how it ended."""
    while (code := process.returncode) is None:
        await asyncio.sleep(_POLL_S)
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def _child_pids() -> list[int]:
    pids = []
    for folder in Path("/proc").iterdir():
        with suppress(OSError):
            if folder.name.isdigit() and b"\nPPid:\t%d\n" % os.getpid() in (folder / "status").read_bytes():
                pids.append(int(folder.name))
    return pids
