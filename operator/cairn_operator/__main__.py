"""The operator's process. kopf watches; every event only calls for a pass over the resource that it concerns."""

import argparse
import asyncio
import os
import sys
from dataclasses import fields
from typing import Any

import kopf

from cairn_crds.resource import GROUP, VERSION
from cairn_operator import naming
from cairn_operator.directory import Directory, Key
from cairn_operator.installation import Installation
from cairn_operator.kube import OWNED_KINDS, ApiError, Kube
from cairn_operator.metrics import health_port
from cairn_operator.passes import Passes
from cairn_operator.reconciler import Reconciler
from cairn_operator.secret_values import made_once
from cairn_operator.teams import TeamReconciler, teams_of
from cairn_store.connection import URL_VARIABLE, Connection
from cairn_worker.logs import log_as_json


async def run(arguments: argparse.Namespace) -> None:
    namespace = arguments.namespace
    installation = Installation(**{field.name: getattr(arguments, field.name) for field in fields(Installation)})
    kube = Kube()
    admin_key = await made_once(kube, namespace, arguments.admin_key_secret, "key")
    password = await made_once(kube, namespace, arguments.redis_secret, "password") if arguments.redis_secret else None

    # The oldest first, so that it has the first call on a name.
    resources = sorted(await kube.list("ModelDeployment"), key=lambda one: one["metadata"]["creationTimestamp"])
    names = {Key.of(resource): resource.get("status", {}).get("servedNames", []) for resource in resources}
    directory = Directory(Connection(os.environ[URL_VARIABLE], password), names)
    # With a definition or a right missing, no catalog could ever be published.
    await kube.list("Team", namespace)
    # Teams have connections of their own, so that a revocation does not wait behind every ModelDeployment.
    deployments, teams = (
        Reconciler(kube, directory, installation),
        TeamReconciler(Kube(), directory, namespace, admin_key),
    )
    passes, team_passes = Passes("ModelDeployment", deployments.reconcile), Passes("Team", teams.reconcile)
    team_passes.call_for(teams_of(namespace))
    for key in names:
        passes.call_for(key)
    publishing = asyncio.create_task(directory.keep_published())
    registry, settings = _watches(passes, team_passes)
    conditions = {"ModelDeployment": deployments.conditions, "Team": teams.conditions}
    try:
        async with health_port(arguments.host, arguments.health_port, directory, conditions):
            await kopf.operator(registry=registry, settings=settings, standalone=True, clusterwide=True)
    finally:
        publishing.cancel()


def _watches(passes: Passes, team_passes: Passes) -> tuple[kopf.OperatorRegistry, kopf.OperatorSettings]:
    """Only `on.event`: kopf's other handlers put finalizers and annotations on their objects."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to watch all namespaces and definitions.
    settings.scanning.disabled = True
    # A connection that died silently is otherwise watched for ever.
    settings.watching.server_timeout, settings.watching.client_timeout = 300, 330

    @kopf.on.login(registry=registry)
    def login(**arguments: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_via_client(**arguments)

    @kopf.on.event(GROUP, VERSION, "modeldeployments", registry=registry)
    async def resource_changed(body: kopf.Body, **_: Any) -> None:
        passes.call_for(Key.of(body))

    @kopf.on.event(GROUP, VERSION, "teams", registry=registry)
    async def team_changed(body: kopf.Body, **_: Any) -> None:
        team_passes.call_for(teams_of(body["metadata"]["namespace"]))

    async def part_changed(body: kopf.Body, **_: Any) -> None:
        passes.call_for(Key(body["metadata"]["namespace"], body["metadata"]["labels"][naming.DEPLOYMENT]))

    for kind, api_version in (OWNED_KINDS | {"Pod": "v1"}).items():
        group, _, version = api_version.rpartition("/")
        settings.watching.label_selectors[group, version, kind] = naming.DEPLOYMENT
        kopf.on.event(group=group, version=version, kind=kind, id=kind, registry=registry)(part_changed)
    return registry, settings


def main() -> None:
    defaults = Installation()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespace", default=defaults.namespace, help="Cairn's own.")
    parser.add_argument("--host", default="0.0.0.0")
    parser.add_argument("--health-port", type=int, default=9090)
    parser.add_argument("--admin-key-secret", required=True)
    parser.add_argument("--redis-secret", help=f"Has the password for {URL_VARIABLE}.")
    parser.add_argument("--llamacpp-image", default=defaults.llamacpp_image)
    parser.add_argument("--vllm-image", default=defaults.vllm_image)
    parser.add_argument("--image-pull-policy", default=defaults.image_pull_policy)
    parser.add_argument("--control-plane-image", default=defaults.control_plane_image)
    parser.add_argument("--router-url", default=defaults.router_url, help="As a pod in any namespace reaches them.")
    log_as_json()
    try:
        asyncio.run(run(parser.parse_args()))
    except ApiError as error:
        sys.exit(f"The operator cannot start: {error}")


if __name__ == "__main__":
    main()
