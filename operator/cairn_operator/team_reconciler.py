"""One pass over the Teams of one namespace: read them and their Secrets, publish, report."""

import asyncio
import logging
from collections.abc import Iterable, Sequence

from pydantic import ValidationError

from cairn_crds.manifest import describe
from cairn_crds.status import Condition, Problem, TeamStatus
from cairn_crds.team import Team
from cairn_operator.catalog_publisher import CatalogPublisher, ObjectKey
from cairn_operator.kube import ApiError, Kube
from cairn_operator.naming import Object
from cairn_operator.secret_values import InstallationKeys, secret_values
from cairn_operator.status import team_status, timestamp
from cairn_operator.team_keys import CheckedTeam, Values, check_teams, keep_keys
from cairn_store.catalog import TeamEntry

log = logging.getLogger(__name__)

# Secrets are read again and again, because the right to watch them is the right to list them all.
_POLL_S = 2


def teams_of(namespace: str) -> ObjectKey:
    """Whether a key counts depends on all the Teams, so they are reconciled together."""
    return ObjectKey(namespace, "teams")


class TeamReconciler:
    def __init__(self, kube: Kube, publisher: CatalogPublisher, namespace: str, keys: InstallationKeys) -> None:
        self._kube, self._publisher, self._namespace, self._keys = kube, publisher, namespace, keys
        self.conditions: dict[ObjectKey, list[Condition]] = {}
        """The conditions of the Teams in Cairn's own namespace."""

    async def reconcile(self, key: ObjectKey) -> float | None:
        listed = await self._kube.list("Team", key.namespace)
        resources = {one["metadata"]["name"]: one for one in listed if "deletionTimestamp" not in one["metadata"]}
        if key.namespace != self._namespace:
            advice = f"A Team counts only in Cairn's own namespace. Move it and its Secret to {self._namespace}."
            for resource in resources.values():
                await self._report(resource, 0, [Problem("WrongNamespace", advice)])
            return None

        checked = await self._check(resources)
        published = await self._publisher.put_teams(team.entry for team in checked)
        effect = "Routers ask the operator for keys and limits, and keep their old ones if Redis is unsuitable."
        unpublished = Problem("RedisUnavailable", f"{self._publisher.redis_error} {effect}")
        for entry, problems in checked:
            resource, problems = resources[entry.name], problems if published else [unpublished, *problems]
            self.conditions[ObjectKey.of(resource)] = await self._report(resource, len(entry.key_digests), problems)
        for gone in [known for known in self.conditions if known.name not in resources]:
            del self.conditions[gone]
        return _POLL_S

    async def _check(self, resources: dict[str, Object]) -> list[CheckedTeam]:
        teams, unreadable = [], []
        for name, resource in resources.items():
            try:
                teams.append(Team.model_validate(resource | {"metadata": {"name": name}}))
            except ValidationError as error:
                unreadable.append(CheckedTeam(TeamEntry(name), [Problem("InvalidSpec", describe(error))]))
        secrets, errors = await self._read_secrets({team.spec.keys_secret_ref.name for team in teams})
        checked = check_teams(teams, secrets, self._keys.admin)
        if errors:
            checked = keep_keys(teams, checked, errors, await self._publisher.known_teams())
        return checked + unreadable

    async def _read_secrets(self, names: Iterable[str]) -> tuple[dict[str, Values], dict[str, str]]:
        """With the error of each that cannot be read, which must not hold up another team's revocation."""
        secrets: dict[str, Values] = {}
        errors: dict[str, str] = {}

        async def read(name: str) -> None:
            try:
                if secret := await self._kube.get("Secret", self._namespace, name):
                    secrets[name] = secret_values(secret)
            except ApiError as error:
                errors[name] = str(error)

        await asyncio.gather(*map(read, names))
        return secrets, errors

    async def _report(self, resource: Object, keys: int, problems: Sequence[Problem]) -> list[Condition]:
        before = TeamStatus.model_validate(resource.get("status", {}))
        status = team_status(before, keys, problems, resource["metadata"]["generation"], timestamp())
        if status != before:
            log.info("the Team %s: %s", ObjectKey.of(resource), status.conditions[0].message)
            await self._kube.write_status(resource, status.model_dump(by_alias=True))
        return status.conditions
