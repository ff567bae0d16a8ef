"""Who is calling, and what they may use."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from cairn_router.errors import ApiError, unavailable
from cairn_router.fleet import Fleet
from cairn_store.catalog import Deployment, TeamEntry, key_digest

ADMIN_KEY_VARIABLE = "CAIRN_ADMIN_KEY"
ADMIN = TeamEntry("_admin", models=("*",))
"""No Team can have this name, so the admin shares no cache with one."""
CHECK_TEAM = "_check"

_ADMIN_HEADERS = ("x-cairn-cold", "x-cairn-revision")


class _Checker(TeamEntry, frozen=True):
    """A rollout's check. The admin key must not reach a user's namespace, so its key is the workers' token."""

    def may_use(self, deployment: Deployment) -> bool:
        """Even a model that is named "*" is only one."""
        return deployment.model in self.models


@dataclass(frozen=True)
class Gate:
    admin_key: str | None
    """With None, whoever has no team's key is the admin."""

    def admit(self, headers: Mapping[str, str], fleet: Fleet) -> TeamEntry:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both, with a key for another service in one of them.
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        keys = list(filter(None, map(str.strip, given)))
        for key in keys:
            if self.admin_key and hmac.compare_digest(key.encode(), self.admin_key.encode()):
                return ADMIN
            if team := fleet.teams_by_key.get(key_digest(key)):
                for name in filter(headers.get, _ADMIN_HEADERS):
                    raise _forbidden(team, f"The header {name}")
                return team
            if checker := _checker(key, fleet):
                return checker
        if self.admin_key is None:
            return ADMIN
        if not keys:
            raise ApiError(401, "This endpoint needs a key: send `Authorization: Bearer KEY`.", "invalid_api_key")
        if fleet.catalog is None:
            raise unavailable("The router cannot check keys yet: it has no catalog.")
        raise ApiError(401, "The API key is not valid.", "invalid_api_key")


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
            return _Checker(CHECK_TEAM, models=(deployment.model,))
    return None


def _forbidden(team: TeamEntry, what: str) -> ApiError:
    return ApiError(403, f"{what} needs the admin key, and this key is the team {team.name}'s.", "admin_only")
