"""The operator's process. kopf watches; each event only queues its resource to be reconciled."""

import argparse
import asyncio
import json
import os
import sys
from dataclasses import fields
from typing import Any, NoReturn

import kopf
from prometheus_client import REGISTRY, disable_created_metrics

from cairn_crds.resource import GROUP, VERSION
from cairn_logs import log_as_json
from cairn_operator import naming
from cairn_operator.autoscaling import Autoscaling
from cairn_operator.catalog_publisher import CatalogPublisher, ObjectKey
from cairn_operator.http_port import http_port
from cairn_operator.installation import Installation
from cairn_operator.kube import OWNED_KINDS, ApiError, Kube
from cairn_operator.leadership import Leadership
from cairn_operator.lease import Lease
from cairn_operator.metrics import Gauges
from cairn_operator.name_owners import NameOwners
from cairn_operator.reconciler import Reconciler
from cairn_operator.secret_values import InstallationKeys, get_or_create
from cairn_operator.team_reconciler import TeamReconciler, teams_of
from cairn_operator.work_queue import WorkQueue
from cairn_store.connection import URL_VARIABLE, Connection

# The API server stores JSON of up to 10,000 levels, in any object's managedFields too. kopf copies all of it, with
# two calls for each level.
_RECURSION_LIMIT = 22_000


async def run(arguments: argparse.Namespace) -> None:
    namespace = arguments.namespace
    installation = Installation(**{field.name: getattr(arguments, field.name) for field in fields(Installation)})
    # Keys and the Lease have connections of their own, so that they do not wait behind every ModelDeployment.
    kube, kube_for_keys = Kube(), Kube()
    key_secrets = arguments.admin_key_secret, arguments.metrics_key_secret, arguments.catalog_key_secret
    keys = InstallationKeys(kube_for_keys, namespace, *key_secrets)
    await keys.refresh()
    for name in keys.empty_secrets:
        _exit_for_empty(namespace, name, "key")
    password = (
        await get_or_create(kube, namespace, arguments.redis_secret, "password") if arguments.redis_secret else None
    )
    if password == "":
        _exit_for_empty(namespace, arguments.redis_secret, "password")
    # With a definition or a right missing, no catalog could ever be published.
    await kube.list("Team", namespace)
    await kube.list("ServedName")

    owners = NameOwners(kube)
    connection = Connection(os.environ[URL_VARIABLE], password)
    publisher, autoscaling = CatalogPublisher(connection, owners), Autoscaling(connection)
    kube.may_change = kube_for_keys.may_change = lambda: publisher.leads
    deployments = Reconciler(kube, owners, publisher, autoscaling, installation)
    teams = TeamReconciler(kube_for_keys, publisher, namespace, keys)
    queue = WorkQueue("ModelDeployment", deployments.reconcile, lambda: publisher.leads)
    team_queue = WorkQueue("Team", teams.reconcile, lambda: publisher.leads)

    def on_lead(all_deployments: list[ObjectKey], all_teams: list[ObjectKey]) -> None:
        autoscaling.forget_all()  # Another operator may have chosen other sizes meanwhile.
        for key in (*all_deployments, *deployments.conditions):
            queue.enqueue(key)
        for its_namespace in {namespace, *(key.namespace for key in all_teams)}:
            team_queue.enqueue(teams_of(its_namespace))

    leadership = Leadership(kube, Lease(Kube(), namespace, arguments.lease), keys, owners, publisher, on_lead)
    await leadership.renew()
    registry, settings = _watches(queue, team_queue, owners, publisher)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    REGISTRY.register(
        Gauges(leadership, publisher, {"ModelDeployment": deployments.conditions, "Team": teams.conditions})
    )
    async with http_port(arguments.host, arguments.health_port, keys, publisher), asyncio.TaskGroup() as group:
        loops = list(
            map(group.create_task, (publisher.keep_published(), leadership.keep(), autoscaling.keep(queue.enqueue)))
        )
        await kopf.operator(registry=registry, settings=settings, standalone=True, clusterwide=True)
        for loop in loops:
            loop.cancel()
    await leadership.resign()


def _exit_for_empty(namespace: str, secret: str, key: str) -> NoReturn:
    sys.exit(f"The Secret {namespace}/{secret} has no value under {key!r}. Add one, or delete the Secret.")


def _watches(
    queue: WorkQueue, team_queue: WorkQueue, owners: NameOwners, publisher: CatalogPublisher
) -> tuple[kopf.OperatorRegistry, kopf.OperatorSettings]:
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
        queue.enqueue(ObjectKey.of(body))

    @kopf.on.event(GROUP, VERSION, "teams", registry=registry)
    async def team_changed(body: kopf.Body, **_: Any) -> None:
        team_queue.enqueue(teams_of(body["metadata"]["namespace"]))

    @kopf.on.event(GROUP, VERSION, "servednames", registry=registry)
    async def owner_changed(body: kopf.Body, **_: Any) -> None:
        owners.invalidate()
        for key in publisher.holders(body["spec"]["name"]):
            queue.enqueue(key)

    async def part_changed(body: kopf.Body, **_: Any) -> None:
        if name := body["metadata"].get("labels", {}).get(naming.DEPLOYMENT):
            queue.enqueue(ObjectKey(body["metadata"]["namespace"], name))

    for kind, api_version in (OWNED_KINDS | {"Pod": "v1"}).items():
        group, _, version = api_version.rpartition("/")
        settings.watching.label_selectors[group, version, kind] = naming.DEPLOYMENT
        kopf.on.event(group=group, version=version, kind=kind, id=kind, registry=registry)(part_changed)
    return registry, settings


def main() -> None:
    defaults = Installation()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespace", default=defaults.namespace, help="Cairn's own.")
    parser.add_argument("--host", help="Default: every address, IPv4 and IPv6.")
    parser.add_argument("--health-port", type=int, default=9090)
    parser.add_argument("--admin-key-secret", required=True)
    parser.add_argument("--metrics-key-secret", required=True)
    parser.add_argument("--catalog-key-secret", default="cairn-catalog-key")
    parser.add_argument("--lease", default="cairn-operator", help="Of those that run at once, its holder acts.")
    parser.add_argument("--redis-secret", help=f"Has the password for {URL_VARIABLE}.")
    parser.add_argument("--worker-image", default=defaults.worker_image)
    parser.add_argument("--worker-digests", type=json.loads, default={}, help="A JSON object, by engine.")
    parser.add_argument("--image-pull-policy", default=defaults.image_pull_policy)
    parser.add_argument("--control-plane-image", default=defaults.control_plane_image)
    parser.add_argument("--router-url", default=defaults.router_url, help="As a pod in any namespace reaches them.")
    parser.set_defaults(pinned_image=defaults.pinned_image)
    log_as_json()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        asyncio.run(run(parser.parse_args()))
    except ApiError as error:
        sys.exit(f"The operator cannot start: {error}")


if __name__ == "__main__":
    main()
