"""`cairn up`: Redis, the workers and the router, as local processes."""

import asyncio
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

import click

from cairn_cli.endpoint import Endpoint
from cairn_cli.processes import Program, free_ports, run_until_signalled, started
from cairn_cli.redis_server import local_redis
from cairn_cli.weights import find_weights
from cairn_crds.manifest import ManifestError, load_manifest
from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_router.auth import ADMIN_KEY_VARIABLE
from cairn_router.server import REDIS_URL_VARIABLE
from cairn_store.catalog import Catalog, Deployment, WorkerEntry, publish_catalog
from cairn_store.connection import Connection, StoreUnavailable
from cairn_worker.command import CommandError, Site, check_engine, revision, worker_arguments
from cairn_worker.wire import TOKEN_VARIABLE

log = logging.getLogger(__name__)

_PUBLISH_S = 1
_HOST = "127.0.0.1"
# -P keeps the current folder off the import path, where a user's file could hide one of our modules.
_PYTHON = (sys.executable, "-P", "-m")


def read_deployments(file: Path) -> list[ModelDeployment]:
    try:
        deployments = load_manifest(file)
        for deployment in deployments:
            check_engine(deployment)
    except ManifestError as error:
        raise click.ClickException(str(error)) from error
    except CommandError as error:
        raise click.ClickException(f"{file}: {error}") from error
    if not any(deployment.spec.decode.replicas for deployment in deployments):
        raise click.ClickException(f"{file}: spec.decode.replicas is 0, so nothing would serve.")
    return deployments


def run_up(deployments: Sequence[ModelDeployment], endpoint: Endpoint) -> None:
    weights = [find_weights(deployment.spec.model) for deployment in deployments]
    count = sum(len(_members(deployment)) for deployment in deployments)
    redis_port, *ports = free_ports(1 + count)
    # The engine's threads spin while they wait for each other, so more threads than cores is ruinous.
    threads = max(1, _usable_cores() // count)
    redis = local_redis(endpoint.folder, redis_port, durable=False)
    snapshots = endpoint.folder / "snapshots"

    programs, entries = [redis.program], []
    for deployment, model_path in zip(deployments, weights, strict=True):
        token, workers = secrets.token_urlsafe(32), []
        for name, role in _members(deployment):
            site = Site(model_path, snapshots / name, _HOST, ports.pop(), threads)
            command = [*_PYTHON, "cairn_worker", *worker_arguments(deployment, site)]
            programs.append(Program(name, command, site.port, endpoint.folder / f"{name}.log", {TOKEN_VARIABLE: token}))
            workers.append(WorkerEntry(name, f"http://{_HOST}:{site.port}", role, revision(deployment), "cairn"))
        entries.append(_catalog_entry(deployment, workers, token))
    programs.append(_router(endpoint, redis.url))

    log.info("Starting %s. Their logs are in %s.", ", ".join(program.name for program in programs), endpoint.folder)
    publishing = _keep_published(Catalog(tuple(entries)), redis.url, redis_port)
    try:
        run_until_signalled(programs, publishing, endpoint.announce_when_ready())
    finally:
        shutil.rmtree(snapshots, ignore_errors=True)


def _members(deployment: ModelDeployment) -> list[tuple[str, Role]]:
    def pool(role: Role) -> Iterator[tuple[str, Role]]:
        return ((f"{deployment.metadata.name}-{role}-{n}", role) for n in range(deployment.spec.replicas(role)))

    return [member for role in get_args(Role) for member in pool(role)]


def _catalog_entry(deployment: ModelDeployment, workers: Sequence[WorkerEntry], token: str) -> Deployment:
    spec = deployment.spec
    return Deployment(
        model=deployment.served_name,
        workers=tuple(workers),
        token=token,
        aliases=tuple(spec.model.aliases),
        min_tokens=spec.prefill.min_tokens if spec.prefill else 0,
        prefill_ahead=spec.checkpoints.prefill_ahead,
        ttl_s=spec.checkpoints.ttl_s,
    )


def _router(endpoint: Endpoint, redis_url: str) -> Program:
    """This process keeps the socket open, so a request that comes while the router restarts only waits."""
    descriptor = endpoint.listener.fileno()
    command = [*_PYTHON, "cairn_router", f"--fd={descriptor}", *([] if endpoint.needs_key else ["--no-auth"])]
    environment = {REDIS_URL_VARIABLE: redis_url, ADMIN_KEY_VARIABLE: endpoint.admin_key}
    return Program("router", command, environment=environment, inherits=(descriptor,))


async def _keep_published(catalog: Catalog, redis_url: str, redis_port: int) -> None:
    await started(redis_port)
    connection = Connection(redis_url)
    try:
        while True:
            with suppress(StoreUnavailable):
                await publish_catalog(connection, catalog)
            await asyncio.sleep(_PUBLISH_S)
    finally:
        await connection.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
