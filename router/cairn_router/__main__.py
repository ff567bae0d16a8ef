"""The router's process, for a catalog in Redis. It serves on a listening socket that it inherits."""

import argparse
import asyncio
import logging
import os
import signal
import socket
from contextlib import suppress

import uvloop

from cairn_router.auth import ADMIN_KEY_VARIABLE, Gate
from cairn_router.server import REDIS_URL_VARIABLE, serve


async def serve_until_terminated(listener: socket.socket, gate: Gate) -> None:
    serving = asyncio.create_task(serve(listener, os.environ[REDIS_URL_VARIABLE], gate))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fd", type=int, required=True)
    parser.add_argument("--no-auth", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="router: %(message)s")
    gate = Gate(None if arguments.no_auth else os.environ[ADMIN_KEY_VARIABLE])
    uvloop.run(serve_until_terminated(socket.socket(fileno=arguments.fd), gate))


if __name__ == "__main__":
    main()
