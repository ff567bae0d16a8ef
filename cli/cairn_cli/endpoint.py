"""The endpoint that `cairn up` and `cairn route` open: its socket, its key and its folder."""

import asyncio
import errno
import itertools
import json
import logging
import os
import shlex
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click
import platformdirs
from filelock import FileLock

from cairn_cli.key import new_key
from cairn_engines.client import FAILURES, Client, ServerError, new_session
from cairn_router.api.health import POLICY_REFUSED
from cairn_router.api.listener import is_on_loopback, listen
from cairn_router.api.origins import cors_origins
from cairn_router.telemetry.tracing import check_tracing

log = logging.getLogger(__name__)

_POLL_S = 0.1
_POLLS_BETWEEN_LOGS = 300


@dataclass(frozen=True)
class Endpoint:
    listener: socket.socket
    state_dir: Path
    needs_key: bool

    @classmethod
    def open(cls, host: str, port: int, no_auth: bool, state_dir: Path | None, *, has_teams: bool = False) -> Self:
        """The port is taken first, so that a clash shows before any download."""
        try:
            cors_origins(os.environ)
            check_tracing(os.environ)
        except ValueError as error:
            raise click.ClickException(str(error)) from error
        listener = _listen(host, port)
        state_dir = (state_dir or platformdirs.user_state_path("cairn")).absolute()
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        needs_key = (has_teams or not is_on_loopback(listener)) and not no_auth
        endpoint = cls(listener, state_dir, needs_key)
        _ensure_key(endpoint.admin_key_file)
        endpoint.folder.mkdir(mode=0o700, exist_ok=True)
        return endpoint

    @property
    def admin_key_file(self) -> Path:
        return self.state_dir / "admin-key"

    @property
    def admin_key(self) -> str:
        return self.admin_key_file.read_text().strip()

    @property
    def folder(self) -> Path:
        """This run's own folder. Runs that share a state folder have different ports."""
        return self.state_dir / f"port-{self.listener.getsockname()[1]}"

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def announce_when_ready(self) -> None:
        async with new_session() as session:
            for attempt in itertools.count(1):
                router = Client(session, self.url, self.admin_key)
                try:
                    await router.read("/readyz")
                    models = [model["id"] for model in (await router.call("/v1/models"))["data"]]
                    break
                except FAILURES as error:
                    if isinstance(error, ServerError) and error.code == POLICY_REFUSED:
                        raise click.ClickException(error.message) from error
                    if attempt % _POLLS_BETWEEN_LOGS == 0:
                        log.info("Still starting. %s", error)
                    await asyncio.sleep(_POLL_S)
        key_file = shlex.quote(str(self.admin_key_file))
        key = f' -H "Authorization: Bearer $(cat {key_file})"' if self.needs_key else ""
        body = json.dumps({"model": models[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100})
        click.echo(
            f"\nReady at {self.url}/v1, serving {', '.join(models)}. Try:\n\n"
            f"  curl {shlex.quote(self.url + '/v1/chat/completions')} -H 'Content-Type: application/json'{key}"
            f" -d {shlex.quote(body)}\n\n"
            f"The dashboard is at {self.url}/ui. The admin key is in {key_file}. Press Ctrl-C to stop."
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise click.ClickException(
                f"Port {port} is already in use on {host}. Choose another with --port."
            ) from error
        raise click.ClickException(f"Cannot listen on {host}, port {port}: {error.strerror}") from error


def _ensure_key(path: Path) -> None:
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_private(path, f"{new_key()}\n")
        key = path.read_text().strip()
    if not key:
        raise click.ClickException(f"{path} is empty. Write a key in it, or delete it to have one made.")


def write_private(path: Path, text: str) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
