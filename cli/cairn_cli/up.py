"""`cairn up`: Redis, the workers and the router, as local processes."""

import asyncio
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from cairn_cli.endpoint import Endpoint
from cairn_cli.local_deployment import LocalDeployment
from cairn_cli.processes import Program, free_ports, run_until_signalled, started
from cairn_cli.redis_server import local_redis
from cairn_crds.model_deployment import ROLES, ModelDeployment, Role
from cairn_router.auth import ADMIN_KEY_VARIABLE
from cairn_store.catalog import Catalog, Deployment, WorkerEntry, publish_catalog
from cairn_store.connection import URL_VARIABLE, Connection, StoreUnavailable
from cairn_worker.command import Site, worker_arguments
from cairn_worker.revision import revision
from cairn_worker.wire import TOKEN_VARIABLE

log = logging.getLogger(__name__)

_PUBLISH_S = 1
_HOST = "127.0.0.1"
# -P keeps the current folder off the import path, where a user's file could hide one of our modules.
_PYTHON = (sys.executable, "-P", "-m")


def run_up(deployments: Sequence[LocalDeployment], endpoint: Endpoint) -> None:
    weights = [local.fetch_weights() for local in deployments]
    count = sum(len(_members(local.resource)) for local in deployments)
    redis_port, *ports = free_ports(1 + count)
    # The engine's threads spin while they wait for each other, so more threads than cores is ruinous.
    threads = max(1, _usable_cores() // count)
    redis = local_redis(endpoint.folder, redis_port, durable=False)
    snapshots = endpoint.folder / "snapshots"

    programs, entries = [redis.program], []
    for local, gguf in zip(deployments, weights, strict=True):
        deployment, token, workers = local.resource, secrets.token_urlsafe(32), []
        environment = local.environment | {TOKEN_VARIABLE: token}
        for name, role in _members(deployment):
            site = Site(gguf, snapshots / name, _HOST, ports.pop(), threads)
            command = [*_PYTHON, "cairn_worker", *worker_arguments(deployment, role, site)]
            programs.append(Program(name, command, site.port, endpoint.folder / f"{name}.log", environment))
            workers.append(WorkerEntry(name, f"http://{_HOST}:{site.port}", role, revision(deployment), "cairn"))
        entries.append(Deployment.of(deployment, deployment.served_names, workers, token))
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

    return [member for role in ROLES for member in pool(role)]


def _router(endpoint: Endpoint, redis_url: str) -> Program:
    """This process keeps the socket open, so a request that comes while the router restarts only waits."""
    descriptor = endpoint.listener.fileno()
    command = [*_PYTHON, "cairn_router", f"--fd={descriptor}", *([] if endpoint.needs_key else ["--no-auth"])]
    environment = {URL_VARIABLE: redis_url, ADMIN_KEY_VARIABLE: endpoint.admin_key}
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
