"""Runs a command with no network but its own loopback: python -m tests.rigs.clients.offline COMMAND..."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from cairn_cli.redis_server import find_redis_server
from tests.rigs.clients.model import clients_model

_INSIDE = "--inside"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def main(command):
    if command[0] == _INSIDE:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        os.execvp(command[1], command[1:])
    # These download on first use.
    clients_model()
    find_redis_server()
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        sys.exit("The real clients run only in a network namespace, and this user cannot make one. Run it as root.")
    os.execvp("unshare", [*unshare, sys.executable, "-m", __spec__.name, _INSIDE, *command])


if __name__ == "__main__":
    main(sys.argv[1:])
