"""What the routers have learned of each revision's chat template, for each other and for the operator."""

import msgspec

from cairn_prompt.canonical import digest, sorted_json
from cairn_prompt.probe import Template
from cairn_store.catalog import Deployment
from cairn_store.connection import PREFIX, Connection

TTL_S = 60
"""Routers renew a record while a worker of the revision runs."""

MAX_BYTES = 16 * 2**10
"""A worker shapes the result, and no team's share of Redis counts it."""


class ProbeResult(msgspec.Struct, frozen=True):
    template: Template | None
    """None if it could not be probed."""


def template_key(deployment: Deployment, revision: str) -> str:
    """A template can behave otherwise under other settings."""
    given = [deployment.id, revision, deployment.rules.template_kwargs]
    return f"{PREFIX}template:{digest(sorted_json(given))}"


async def publish_template(connection: Connection, key: str, probed: ProbeResult) -> None:
    async with connection.attempt():
        await connection.redis.set(key, msgspec.json.encode(probed), ex=TTL_S)


async def read_template(connection: Connection, key: str) -> ProbeResult | None:
    async with connection.attempt():
        document = await connection.redis.get(key)
    return msgspec.json.decode(document, type=ProbeResult) if document else None
