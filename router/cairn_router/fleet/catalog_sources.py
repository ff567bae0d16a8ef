"""Where a router's catalog comes from: Redis, the operator, or the servers that it was given."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from cairn_crds.model_deployment import Role
from cairn_engines.client import FAILURES, Client, ServerError, Session
from cairn_engines.models import listed_model
from cairn_engines.registry import ENGINES
from cairn_engines.wire import TOKEN_VARIABLE
from cairn_prompt.policy import Rules
from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.worker import PROBE_TIMEOUT_S
from cairn_store.catalog import (
    CONFIRMED_S,
    OPERATOR_PATH,
    Catalog,
    Deployment,
    WorkerEntry,
    decode_catalog,
    read_catalog,
)
from cairn_store.connection import Connection, StoreUnavailable

log = logging.getLogger(__name__)

_POLL_S, _ASKING_S = 0.5, 2
_MAX_CATALOG_BYTES = 512 * 2**20
"""As in Redis. The limits on a worker's answer would let a few namespaces make it unreadable."""


@dataclass(frozen=True)
class Servers:
    """Servers that Cairn did not start."""

    roles: Mapping[str, Role]
    """By base URL."""
    token: str = ""
    rules: Rules = field(default_factory=Rules)
    min_tokens: int = 1024
    max_wait_for_room_s: float = 120


class _Identity(NamedTuple):
    model: str
    entry: WorkerEntry
    ranks: int

    @property
    def entries(self) -> list[WorkerEntry]:
        return self.entry.each_rank(self.ranks)


@dataclass(frozen=True)
class Operators:
    """The operators' Service. Only the leader gives the catalog."""

    url: str
    key: Callable[[], bytes]

    async def catalog(self, session: Session) -> Catalog | None:
        # The Service picks an operator for each connection.
        client = Client(session, self.url, self.key().decode(errors="replace"), {"Connection": "close"})
        with suppress(*FAILURES):
            async with asyncio.timeout(_ASKING_S), await client.open(OPERATOR_PATH) as response:
                return decode_catalog(await response.read(_MAX_CATALOG_BYTES))
        return None


async def follow_catalog(fleet: Fleet, connection: Connection, session: Session, operators: Operators | None) -> None:
    """From Redis, or from the operator if that has not confirmed it. With none, the last one stays in use."""
    has_heard, doubted_until = False, -math.inf
    while True:
        catalog, is_confirmed, told = None, False, None
        with suppress(StoreUnavailable):
            catalog, is_confirmed = await read_catalog(connection)
        # A Redis that is just back has the catalog of before, maybe still confirmed, with keys revoked since.
        if operators and (not is_confirmed or time.monotonic() < doubted_until):
            if told := await operators.catalog(session):
                doubted_until = doubted_until if is_confirmed else time.monotonic() + CONFIRMED_S
                catalog, is_confirmed = told.completed_from(fleet.deployments), True
            elif has_heard:
                catalog, is_confirmed = None, False
        has_heard |= is_confirmed
        fleet.is_stale = bool(operators and has_heard and not is_confirmed)
        fleet.stale_models = told.unknown if told else ()
        if catalog and catalog != fleet.catalog:
            fleet.adopt(catalog)
        await asyncio.sleep(_POLL_S)


async def discover(fleet: Fleet, session: Session, servers: Servers) -> None:
    """Each server is served from the moment it has said what it is, and anew if it comes back as something else."""
    found: dict[str, _Identity] = {}
    fleet.awaited = list(servers.roles)

    def adopt(url: str, identity: _Identity) -> None:
        model, entry, _ = identity
        log.info("%s serves %s (%s)", url, model, entry.kind + f", {entry.role}" * entry.paired)
        if entry.role == "prefill" and not (entry.paired or ENGINES[entry.kind].transfers_kv):
            log.warning("%s will get no work: Cairn cannot hand state over from this kind of server", url)
        if found.pop(url, None):
            fleet.adopt(_catalog(found.values(), servers))  # So that nothing learnt of the old one is kept.
        found[url] = identity
        fleet.adopt(_catalog(found.values(), servers))

    async def follow(url: str, role: Role) -> None:
        client = Client(session, url, servers.token)
        adopt(url, await _wait_to_identify(client, role))
        fleet.awaited.remove(url)
        identified_boot = None
        while True:
            await asyncio.sleep(_POLL_S)
            # A restart can change its role or its ranks too.
            boot = worker.boot if (worker := fleet.worker(found[url].entries[0].name)) else None
            if boot != identified_boot or _is_in_doubt(fleet, found[url]):
                with suppress(*FAILURES):
                    async with asyncio.timeout(PROBE_TIMEOUT_S):
                        identity = await _identify(client, role, found[url].model)
                    identified_boot = boot
                    if identity != found[url]:
                        adopt(url, identity)

    await asyncio.gather(*(follow(url, role) for url, role in servers.roles.items()))


def _is_in_doubt(fleet: Fleet, identity: _Identity) -> bool:
    model, entry, _ = identity
    worker = fleet.worker(identity.entries[0].name)
    return not worker or not worker.ready or (worker.status.model, worker.status.revision) != (model, entry.revision)


def _catalog(identities: Iterable[_Identity], servers: Servers) -> Catalog:
    by_model = groupby(sorted(identities, key=lambda one: (one.model, one.entry.name)), key=lambda one: one.model)
    deployments = (
        Deployment(
            model,
            tuple(entry for one in same for entry in one.entries),
            servers.token,
            (),
            servers.min_tokens,
            rules=servers.rules,
            max_wait_for_room_s=servers.max_wait_for_room_s,
        )
        for model, same in by_model
    )
    return Catalog(tuple(deployments))


async def _wait_to_identify(client: Client, role: Role) -> _Identity:
    logged = None
    while True:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_S):
                return await _identify(client, role)
        except FAILURES as error:
            cause = str(error) or "it does not answer"
            if isinstance(error, ServerError) and error.status in (401, 403):
                cause = f"it refuses the key; put its key in {TOKEN_VARIABLE}"
            if cause != logged:
                log.warning("waiting for %s: %s", client.url, logged := cause)
        await asyncio.sleep(_POLL_S)


async def _identify(client: Client, role: Role, known_as: str | None = None) -> _Identity:
    name = client.url.partition("://")[2]
    model = await listed_model(client, known_as)
    for engine in ENGINES.values():
        if found := await engine.identify(client, model):
            paired = found.half is not None
            entry = WorkerEntry(name, client.url, found.half or role, found.revision, engine.kind, paired=paired)
            return _Identity(found.model, entry, found.ranks)
    raise ServerError(502, "it is no server that Cairn knows")
