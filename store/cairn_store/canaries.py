"""How a canary and the stable revision beside it have served, for the operator's status."""

from collections.abc import Mapping
from typing import NamedTuple

from cairn_store.catalog import Canary, Deployment
from cairn_store.connection import PREFIX, Connection

_KEY = PREFIX + "canary:"
_TTL_S = 86_400

# A served name has one record, however often its revisions change. A request that outlasts its canary adds nothing.
_ADD = f"""
local of, since = unpack(redis.call('HMGET', KEYS[1], 'of', 'since'))
if of ~= ARGV[1] then
  if since and tonumber(ARGV[2]) < tonumber(since) then return end
  redis.call('DEL', KEYS[1])
  redis.call('HSET', KEYS[1], 'of', ARGV[1], 'since', ARGV[2])
end
for at = 3, #ARGV, 2 do redis.call('HINCRBYFLOAT', KEYS[1], ARGV[at], ARGV[at + 1]) end
redis.call('EXPIRE', KEYS[1], {_TTL_S})
"""


class Tally(NamedTuple):
    requests: int = 0
    """A request counts for each revision that tried it."""
    errors: int = 0
    first_token_s: float = 0
    """The sum over those that were answered."""


async def add_tallies(
    connection: Connection, deployment: Deployment, canary: Canary, tallies: Mapping[str, Tally], began_at: float
) -> None:
    """Of one request, by revision."""
    amounts: list[str | float] = []
    for side in tallies.keys() & {canary.stable, canary.revision}:
        for field, amount in zip(_fields(side), tallies[side], strict=True):
            amounts += field, amount
    if amounts:
        keys = [_KEY + deployment.model]
        await connection.run(_ADD, _comparison(deployment, canary), began_at, *amounts, keys=keys)


async def read_tally(connection: Connection, deployment: Deployment, canary: Canary, revision: str) -> Tally:
    async with connection.attempt():
        of, *found = await connection.redis.hmget(_KEY + deployment.model, ["of", *_fields(revision)])
    if of != _comparison(deployment, canary):
        return Tally()
    requests, errors, first_token_s = (float(value or 0) for value in found)
    return Tally(int(requests), int(errors), first_token_s)


def _comparison(deployment: Deployment, canary: Canary) -> str:
    return f"{deployment.id}:{canary.stable}:{canary.revision}"


def _fields(revision: str) -> list[str]:
    return [f"{revision}:{field}" for field in Tally._fields]
