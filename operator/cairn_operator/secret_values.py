"""Reading Secrets, and making the installation's own keys."""

import base64
import hmac
import re
import secrets

from cairn_operator.kube import Kube
from cairn_operator.naming import MANAGED, Object


def secret_text(secret: Object | None, key: str) -> str:
    return secret_values(secret or {}).get(key, "")


def secret_values(secret: Object) -> dict[str, str]:
    """A value need not be text."""
    data = secret.get("data") or {}
    return {name: base64.b64decode(encoded or "").decode(errors="replace") for name, encoded in data.items()}


def new_secret_text() -> str:
    """A random secret that is safe in a URL or on a command line."""
    return secrets.token_hex(24)


def is_secret_text(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{48}", text))


async def get_or_create(kube: Kube, namespace: str, name: str, key: str) -> str:
    """The Secret has no owner, so it outlives an upgrade and an uninstall."""
    while (secret := await kube.get("Secret", namespace, name)) is None:
        metadata = {"name": name, "namespace": namespace, "labels": MANAGED}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {key: new_secret_text()}}
        await kube.create(body)
    return secret_text(secret, key)


class InstallationKeys:
    """The admin key, the metrics key and the routers' key to the catalog, as their Secrets have them now."""

    def __init__(self, kube: Kube, namespace: str, admin_secret: str, metrics_secret: str, catalog_secret: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._admin, self._metrics, self._catalog = admin_secret, metrics_secret, catalog_secret
        self._keys = dict.fromkeys((admin_secret, metrics_secret, catalog_secret), "")

    @property
    def admin(self) -> str:
        return self._keys[self._admin]

    async def refresh(self) -> None:
        """A Secret that was deleted is made again, with a new key. An empty key is never accepted."""
        for name in self._keys:
            self._keys[name] = await get_or_create(self._kube, self._namespace, name, "key")

    @property
    def empty_secrets(self) -> list[str]:
        return [name for name, key in self._keys.items() if not key.strip()]

    def may_read_metrics(self, authorization: str) -> bool:
        return self._is_one_of(authorization, self._admin, self._metrics)

    def may_read_catalog(self, authorization: str) -> bool:
        """Not with the admin key: the catalog has the workers' tokens."""
        return self._is_one_of(authorization, self._catalog)

    def _is_one_of(self, authorization: str, *secret_names: str) -> bool:
        scheme, _, bearer = authorization.partition(" ")
        given = bearer.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        keys = (self._keys[name].strip().encode() for name in secret_names)
        return bool(given) and any(hmac.compare_digest(given, key) for key in keys)
