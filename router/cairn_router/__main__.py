"""The router's process, for a catalog in Redis: under `cairn up`, or as a replica in a cluster."""

import argparse
import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from cairn_logs import log_as_json
from cairn_router.api.auth import ADMIN_KEY_FILE_VARIABLE, Authenticator
from cairn_router.api.key_file import KeyFile
from cairn_router.api.listener import listen
from cairn_router.api.origins import cors_origins
from cairn_router.fleet.catalog_sources import Operators
from cairn_router.server import Replica, serve
from cairn_router.telemetry.tracing import check_tracing
from cairn_store.connection import URL_VARIABLE


async def serve_until_terminated(listener: socket.socket, auth: Authenticator, replica: Replica | None) -> None:
    serving = asyncio.create_task(serve(listener, os.environ[URL_VARIABLE], auth, replica=replica))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, replica.terminated.set if replica else serving.cancel)
    with suppress(asyncio.CancelledError):
        await serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--fd", type=int, help="Serve on this inherited socket.")
    where.add_argument("--port", type=int, help="Serve on this port, as a replica.")
    parser.add_argument("--host", default="::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    parser.add_argument("--health-port", type=int, default=9090)
    parser.add_argument("--drain-s", type=int, default=600, help="How long a stopping replica finishes its streams.")
    parser.add_argument("--operator-url", help="Where a replica gets the catalog while Redis has none.")
    parser.add_argument("--catalog-key-file", type=Path, default="/etc/cairn/catalog-key/key")
    parser.add_argument("--no-auth", action="store_true")
    arguments = parser.parse_args()
    log_as_json()
    admin_key_file = os.environ.get(ADMIN_KEY_FILE_VARIABLE)
    if not admin_key_file and not arguments.no_auth:
        sys.exit(f"Set {ADMIN_KEY_FILE_VARIABLE} to the file that holds the admin key.")
    try:
        cors_origins(os.environ)
        check_tracing(os.environ)
    except ValueError as error:
        sys.exit(str(error))
    if arguments.port is None:
        listener, replica = socket.socket(fileno=arguments.fd), None
    else:
        listener = listen(arguments.host, arguments.port)
        operators = arguments.operator_url and Operators(
            arguments.operator_url, KeyFile(arguments.catalog_key_file).read
        )
        replica = Replica(listen(arguments.host, arguments.health_port), arguments.drain_s, operators)
    auth = Authenticator.of(listener, Path(admin_key_file) if admin_key_file else None, needs_key=not arguments.no_auth)
    uvloop.run(serve_until_terminated(listener, auth, replica))


if __name__ == "__main__":
    main()
