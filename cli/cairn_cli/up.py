"""`cairn up`: Redis, the workers and the router, as local processes."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress

import click

from cairn_cli.endpoint import Endpoint
from cairn_cli.local_deployment import LocalDeployment
from cairn_cli.machine import Machine
from cairn_cli.processes import PYTHON, Program, run_until_signalled, started
from cairn_cli.redis_server import local_redis
from cairn_cli.run_folder import claimed
from cairn_cli.usage_files import UsageFiles
from cairn_crds.model_deployment import ROLES, ModelDeployment, Role
from cairn_router.api.auth import ADMIN_KEY_FILE_VARIABLE
from cairn_store.catalog import Catalog, Deployment, TeamEntry, key_digest, publish_catalog
from cairn_store.connection import URL_VARIABLE, Connection, StoreUnavailable

log = logging.getLogger(__name__)

_PUBLISH_S = 1


def run_up(deployments: Sequence[LocalDeployment], teams: Sequence[TeamEntry], endpoint: Endpoint) -> None:
    for team in teams:
        if key_digest(endpoint.admin_key) in team.key_digests:
            raise click.ClickException(f"Team {team.name}: one of its keys is the admin key. Give it a key of its own.")
    with claimed(endpoint.folder):
        _run(deployments, teams, endpoint)


def _run(deployments: Sequence[LocalDeployment], teams: Sequence[TeamEntry], endpoint: Endpoint) -> None:
    weights = [local.fetch_weights() for local in deployments]
    machine = Machine(endpoint.folder, sum(len(_workers_of(local.resource)) for local in deployments))
    redis_port = machine.take_port()
    redis = local_redis(endpoint.folder, redis_port, durable=False)

    programs, entries = [], []
    for local, its_weights in zip(deployments, weights, strict=True):
        # In hex, since an engine would take a token that starts with a hyphen for a flag.
        deployment, token, workers = local.resource, secrets.token_hex(32), []
        for name, role in _workers_of(deployment):
            program, ranks = machine.worker(local, its_weights, name, role, token)
            programs.append(program)
            workers += ranks
        entries.append(Deployment.of(deployment, deployment.own_names, workers, token, local.fetch_adapters()))
    programs.append(_router(endpoint, redis.url))

    names = ", ".join(program.name for program in (redis.program, *programs))
    log.info("Starting %s. Their logs are in %s.", names, endpoint.folder)
    publishing = _keep_published(Catalog(tuple(entries), tuple(teams)), redis.url, redis_port)
    # In this place it ends after the router, which records the streams that it cuts, and before Redis.
    saving = UsageFiles(endpoint.folder / "usage", Connection(redis.url)).keep_in_step(redis_port)
    run_until_signalled([redis.program, saving, *programs], publishing, endpoint.announce_when_ready())


def _workers_of(deployment: ModelDeployment) -> list[tuple[str, Role]]:
    name, spec = deployment.metadata.name, deployment.spec
    return [(f"{name}-{role}-{number}", role) for role in ROLES for number in range(spec.replicas(role))]


def _router(endpoint: Endpoint, redis_url: str) -> Program:
    """This process keeps the socket open, so a request that comes while the router restarts only waits."""
    descriptor = endpoint.listener.fileno()
    command = [*PYTHON, "cairn_router", f"--fd={descriptor}", *([] if endpoint.needs_key else ["--no-auth"])]
    environment = {URL_VARIABLE: redis_url, ADMIN_KEY_FILE_VARIABLE: str(endpoint.admin_key_file)}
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
