"""Who is calling, and what they may use."""

import hmac
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cairn_router.api.key_file import KeyFile
from cairn_router.api.listener import is_on_loopback
from cairn_router.api.origins import foreign_header
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_store.catalog import ADMIN, TeamEntry, key_digest

ADMIN_KEY_FILE_VARIABLE = "CAIRN_ADMIN_KEY_FILE"
METRICS_KEY_FILE_VARIABLE = "CAIRN_METRICS_KEY_FILE"
CHECK_TEAM = "_check"

_ADMIN_HEADERS = ("x-cairn-cold", "x-cairn-revision")


class _Checker(TeamEntry, frozen=True):
    """A rollout's check. The admin key must not reach a user's namespace, so its key is the workers' token."""

    namespace: str = ""

    @property
    def caller(self) -> str:
        """A namespace can have any number of checks."""
        return f"{self.name}/{self.namespace}"

    def is_granted(self, *names: str) -> bool:
        """Here "*" is no wildcard, even if a model has that name."""
        return not set(names).isdisjoint(self.models)


@dataclass(frozen=True)
class Authenticator:
    admin_key: KeyFile | None
    metrics_key: KeyFile | None = None
    """A key for /metrics alone."""
    needs_key: bool = True
    """If false, whoever has no team's key is the admin, unless it is a foreign web page."""
    on_loopback: bool = False

    @classmethod
    def of(cls, listener: socket.socket, admin_key_file: Path | None, *, needs_key: bool) -> Self:
        metrics_key_file = os.environ.get(METRICS_KEY_FILE_VARIABLE)
        admin_key, metrics_key = (KeyFile(Path(path)) if path else None for path in (admin_key_file, metrics_key_file))
        return cls(admin_key, metrics_key, needs_key, is_on_loopback(listener))

    def admit(self, headers: Mapping[str, str], fleet: Fleet) -> TeamEntry:
        keys = _keys(headers)
        for key in keys:
            if self.admin_key and self.admin_key.matches(key):
                return ADMIN
            if team := fleet.teams_by_key.get(key_digest(key)):
                for name in filter(headers.get, _ADMIN_HEADERS):
                    raise _forbidden(team, f"The header {name}")
                return team
            if checker := _checker(key, fleet):
                return checker
        if not self.needs_key:
            self._refuse_foreign(headers)
            return ADMIN
        if not keys:
            raise ApiError(401, "This endpoint needs a key: send `Authorization: Bearer KEY`.", "invalid_api_key")
        if fleet.catalog is None:
            raise unavailable("The router cannot check keys yet: it has no catalog.")
        raise ApiError(401, "The API key is not valid.", "invalid_api_key")

    def admit_to_metrics(self, headers: Mapping[str, str], fleet: Fleet) -> None:
        """The metrics name every team, so they need the metrics key or the admin key."""
        if not (self.metrics_key and any(map(self.metrics_key.matches, _keys(headers)))):
            require_admin(self.admit(headers, fleet))

    def is_admin(self, headers: Mapping[str, str], fleet: Fleet) -> bool:
        try:
            return self.admit(headers, fleet) is ADMIN
        except ApiError:
            return False

    def _refuse_foreign(self, headers: Mapping[str, str]) -> None:
        if name := foreign_header(headers, on_loopback=self.on_loopback):
            cause = f"The {name} header is {headers[name.lower()][:200]!r}, so this may come from another site's page."
            raise ApiError(403, f"{cause} Send the admin key, or a team's.", "foreign_origin")


def _keys(headers: Mapping[str, str]) -> list[str]:
    """Anthropic's clients may send both, with a key for another service in one of them."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return list(filter(None, map(str.strip, given)))


def key_name(team: TeamEntry, headers: Mapping[str, str]) -> str:
    """The name in its Secret of the key that admitted this team. The admin's has none."""
    if not team.key_names:
        return ""
    names = dict(zip(team.key_digests, team.key_names, strict=False))
    return next(filter(None, (names.get(key_digest(key)) for key in _keys(headers))), "")


def require_admin(team: TeamEntry, *, or_check: bool = False) -> TeamEntry:
    if team is not ADMIN and not (or_check and isinstance(team, _Checker)):
        raise _forbidden(team, "This route")
    return team


def refuse_check(team: TeamEntry) -> TeamEntry:
    """The checks of all models have one name, and so would see each other's records."""
    return require_admin(team) if isinstance(team, _Checker) else team


def _checker(key: str, fleet: Fleet) -> TeamEntry | None:
    """The token is a key only while there is a candidate to check, and so never under `cairn up` or `cairn route`."""
    for deployment in fleet.deployments:
        is_its_token = hmac.compare_digest(key.encode(), deployment.token.encode())
        if is_its_token and any(worker.state == "candidate" for worker in deployment.workers):
            return _Checker(CHECK_TEAM, models=(deployment.model,), namespace=deployment.namespace)
    return None


def _forbidden(team: TeamEntry, what: str) -> ApiError:
    return ApiError(403, f"{what} needs the admin key, and this key is the team {team.name}'s.", "admin_only")
