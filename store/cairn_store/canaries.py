"""How a canary and the stable revision beside it have served, for the operator's status."""

from typing import NamedTuple

from cairn_store.catalog import Canary
from cairn_store.connection import PREFIX, Connection

_TTL_S = 86_400


class Tally(NamedTuple):
    requests: int = 0
    """A request counts for each revision that tried it."""
    errors: int = 0
    first_token_s: float = 0
    """The sum over those that were answered."""


def _key(deployment_id: str, canary: Canary, revision: str) -> str:
    return f"{PREFIX}canary:{deployment_id}:{canary.stable}:{canary.revision}:{revision}"


async def add_tally(connection: Connection, deployment_id: str, canary: Canary, revision: str, tally: Tally) -> None:
    key = _key(deployment_id, canary, revision)
    async with connection.attempt(), connection.redis.pipeline() as calls:
        for field, amount in tally._asdict().items():
            calls.hincrbyfloat(key, field, amount)
        calls.expire(key, _TTL_S)
        await calls.execute()


async def read_tally(connection: Connection, deployment_id: str, canary: Canary, revision: str) -> Tally:
    async with connection.attempt():
        found = await connection.redis.hmget(_key(deployment_id, canary, revision), list(Tally._fields))
    requests, errors, first_token_s = (float(value or 0) for value in found)
    return Tally(int(requests), int(errors), first_token_s)
