"""The Team resource: who may use which models, and how much."""

from typing import Annotated, Any, Literal

from pydantic import Field

from cairn_crds.checks import Check
from cairn_crds.model import ServedName
from cairn_crds.resource import Metadata, ObjectName, Section


def _limit(description: str) -> Any:
    return Field(None, ge=1, le=10**12, description=description)


class SecretRef(Section):
    name: ObjectName = Field(description="The Secret's name, in this namespace.")


class Limits(Section):
    requests_per_minute: int | None = _limit("Requests that start in a minute.")
    uncached_input_tokens_per_minute: int | None = _limit("Prompt tokens in a minute, but for cached ones.")
    output_tokens_per_minute: int | None = _limit("Tokens generated in a minute.")
    concurrent_requests: int | None = _limit("Requests under way at once.")
    tokens_per_month: int | None = _limit("Computed prompt tokens and output tokens in a calendar month, in UTC.")


class TeamSpec(Section):
    keys_secret_ref: SecretRef = Field(description="Every value of this Secret is one of the team's API keys.")
    models: Annotated[
        list[ServedName],
        Field(max_length=256),
        Check(message='names no model; write served names, or "*" for all', cel="size(self) > 0", holds=len),
    ] = Field(description='The served names or aliases that the team may use, which need not exist yet. "*" is all.')
    limits: Limits = Field(Limits.default(), description="Shared by all routers. One that is left out is no limit.")


class Team(Section):
    """A holder of API keys, with its own models, limits and cache. It counts only in Cairn's own namespace."""

    api_version: Literal["serving.cairn.dev/v1alpha1"]
    kind: Literal["Team"]
    metadata: Metadata
    spec: TeamSpec = Field(description="The team's keys, and what they may do.")

    ignored_fields = ("status",)
