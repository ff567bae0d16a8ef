"""What the routers have found amiss with a revision's workers, for the operator's status."""

from typing import NamedTuple

from cairn_store.connection import PREFIX, Connection

_TTL_S = 10
"""A router renews a key for as long as its finding holds."""


class Findings(NamedTuple):
    slow_transfers: bool = False
    note: str = ""
    """A feature that is off on some worker, and why."""


def _keys(deployment_id: str, revision: str) -> list[str]:
    return [f"{PREFIX}{kind}:{deployment_id}:{revision}" for kind in ("slow-transfers", "worker-note")]


async def publish_findings(connection: Connection, deployment_id: str, revision: str, findings: Findings) -> None:
    values = ("1" if findings.slow_transfers else "", findings.note)
    async with connection.attempt():
        for key, value in zip(_keys(deployment_id, revision), values, strict=True):
            if value:
                await connection.redis.set(key, value, ex=_TTL_S)


async def read_findings(connection: Connection, deployment_id: str, revision: str) -> Findings:
    async with connection.attempt():
        slow_transfers, note = await connection.redis.mget(_keys(deployment_id, revision))
    return Findings(bool(slow_transfers), str(note or ""))
