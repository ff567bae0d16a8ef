"""`cairn key new`: a Secret with a fresh key, and the Team that holds it."""

import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import click
from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from cairn_crds.manifest import describe, dump_yaml
from cairn_crds.resource import GROUP, VERSION
from cairn_crds.team import Team


def new_key() -> str:
    return f"cairn-{secrets.token_urlsafe(32)}"


def new_team_yaml(name: str, models: Sequence[str], limits: Mapping[str, int | None], namespace: str | None) -> str:
    place, secret_name = {"namespace": namespace} if namespace else {}, f"{name}-keys"
    given = {to_camel(limit): value for limit, value in limits.items() if value is not None}
    spec = {"keysSecretRef": {"name": secret_name}, "models": list(models), "limits": given}
    head = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "Team", "metadata": {"name": name, **place}}
    try:
        team = Team.model_validate(head | {"spec": spec})
    except ValidationError as error:
        raise click.UsageError(describe(error)) from error
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret_name, **place},
        # The name tells which key is the old one, when it is time to rotate.
        "stringData": {f"key-{datetime.now(UTC):%Y%m%d-%H%M%S}": new_key()},
    }
    # With the leading marker, it can be appended to a file of other resources.
    return "---\n" + dump_yaml([secret, team.as_written()])
