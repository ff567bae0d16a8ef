"""The API server, as plain mappings and coroutines."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kubernetes
import urllib3
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError, ResourceNotFoundError

from cairn_crds.resource import GROUP, VERSION
from cairn_operator.naming import Object

OWNED_KINDS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "Job": "batch/v1",
    "Service": "v1",
    "PodDisruptionBudget": "policy/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}
_API_VERSIONS = {
    **OWNED_KINDS,
    "ReplicaSet": "apps/v1",
    "Lease": "coordination.k8s.io/v1",
    **dict.fromkeys(("ModelDeployment", "Team", "ServedName"), f"{GROUP}/{VERSION}"),
}
_MANAGER = "cairn"
_TIMEOUT_S = 30
_CONNECTIONS, _CONNECTIONS_OF_A_NAMESPACE = 4, 3
_MERGE = "application/merge-patch+json"


class ApiError(Exception):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        """None if there was no answer."""


class Kube:
    def __init__(self) -> None:
        try:
            kubernetes.config.load_incluster_config()
        except kubernetes.config.ConfigException:
            kubernetes.config.load_kube_config()
        self._client = DynamicClient(kubernetes.client.ApiClient())
        self.may_change: Callable[[], bool] = lambda: True
        """Asked at the last moment, since a call can queue for long. Creating an object changes none."""
        self._resources: dict[str, Any] = {}
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        # A namespace with thousands of resources then has only a few calls ahead of another's.
        self._shares: defaultdict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONNECTIONS_OF_A_NAMESPACE)
        )

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call(self._client.get, kind, namespace=namespace, name=name)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(
        self, kind: str, namespace: str | None = None, *, asker: str | None = None, **selectors: str
    ) -> list[Object]:
        """A list of the whole cluster counts against the share of `asker`, a namespace."""
        listing = await self._call(self._client.get, kind, asker, namespace=namespace, **selectors)
        return [item | {"apiVersion": listing["apiVersion"], "kind": kind} for item in listing["items"]]

    async def create(self, body: Object) -> None:
        """An object that exists is left as it is."""
        await self._unless(409, self._client.create, body["kind"], body=body, field_manager=_MANAGER)

    async def write_unless_changed(self, body: Object) -> bool:
        """Replaces the version of the object that was read, or creates a new one. False if another writer was first."""
        write = self._client.replace if "resourceVersion" in body["metadata"] else self._client.create
        try:
            await self._call(write, body["kind"], body=body, field_manager=_MANAGER)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def apply(self, body: Object) -> None:
        apply = self._client.server_side_apply
        await self._call(apply, body["kind"], body=body, field_manager=_MANAGER, force_conflicts=True)

    async def set_spec(self, obj: Object, **fields: object) -> None:
        body = {"spec": fields}
        await self._unless(404, self._client.patch, obj["kind"], body=body, content_type=_MERGE, **_at(obj))

    async def annotate(self, obj: Object, annotations: dict[str, str]) -> None:
        body = {"metadata": {"annotations": annotations}}
        await self._unless(404, self._client.patch, obj["kind"], body=body, content_type=_MERGE, **_at(obj))

    async def delete(self, obj: Object) -> None:
        await self._unless(404, self._client.delete, obj["kind"], propagation_policy="Background", **_at(obj))

    async def write_status(self, resource: Object, status: Object) -> None:
        def patch(kind: Any, **arguments: Any) -> Any:
            return self._client.patch(kind.subresources["status"], **arguments)

        # With the uid, the patch cannot land on another resource of the same name.
        body = {"metadata": {"uid": resource["metadata"]["uid"]}, "status": status}
        await self._unless(404, patch, resource["kind"], body=body, content_type=_MERGE, **_at(resource))

    async def _unless(self, harmless: int, verb: Callable[..., Any], kind: str, **arguments: Any) -> None:
        try:
            await self._call(verb, kind, **arguments)
        except ApiError as error:
            if error.status != harmless:
                raise

    async def _call(self, verb: Callable[..., Any], kind: str, asker: str | None = None, **arguments: Any) -> Object:
        def call() -> Any:
            return json.loads(
                verb(self._resources[kind], serialize=False, _request_timeout=_TIMEOUT_S, **arguments).data
            )

        try:
            if kind not in self._resources:
                self._resources[kind] = self._client.resources.get(api_version=_API_VERSIONS.get(kind, "v1"), kind=kind)
            namespace = arguments.get("namespace") or arguments.get("body", {}).get("metadata", {}).get("namespace")
            async with self._shares[namespace or asker], self._connections:
                if verb not in (self._client.get, self._client.create) and not self.may_change():
                    raise ApiError(None, "this operator no longer leads")
                answer: Object = await asyncio.to_thread(call)
        except DynamicApiError as error:
            message = str(error.reason)
            with suppress(ValueError, KeyError, TypeError):
                message = json.loads(error.body or "")["message"]
            raise ApiError(error.status, message) from error
        except (ResourceNotFoundError, urllib3.exceptions.HTTPError) as error:
            raise ApiError(None, str(error)) from error
        return answer


def _at(obj: Object) -> dict[str, str]:
    return {"namespace": obj["metadata"]["namespace"], "name": obj["metadata"]["name"]}
