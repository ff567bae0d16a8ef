"""The catalog: what is served, and by which workers. It is one document, replaced whole."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Literal, Self, TypeVar

import msgspec

from cairn_crds.model import Task
from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_crds.quantities import to_seconds
from cairn_prompt.policy import Rules
from cairn_store.connection import PREFIX, Connection

log = logging.getLogger(__name__)

_KEY, _CONFIRMED = PREFIX + "catalog", PREFIX + "catalog-confirmed"
CONFIRMED_S = 3
OPERATOR_PATH = "/catalog"
"""Where the leading operator serves it, for when Redis does not."""

_Entry = TypeVar("_Entry")

Duty = Literal["home", "helper"]
"""A turn is placed on its conversation's home, which keeps the KV cache. A helper does one phase of the turn for it."""


class WorkerEntry(msgspec.Struct, frozen=True):
    name: str
    url: str
    role: Role
    revision: str
    kind: str
    """The worker's engine, as cairn_engines.registry names it."""
    state: Literal["candidate", "serving", "draining"] = "serving"
    model: str | None = None
    """The name that it was started with, which a rollout may be changing."""
    paired: bool = False
    """It serves only together with a worker of the other role, and the prefill worker has the only prefix cache."""
    rank: int | None = None
    """Each data-parallel rank has a KV cache of its own, and so counts as a worker."""
    task: Task = "generate"
    """What it was started for, which a rollout may be changing."""
    takes_adapters: bool = False

    @property
    def duty(self) -> Duty:
        return "home" if self.role == ("prefill" if self.paired else "decode") else "helper"

    @property
    def address(self) -> str:
        """Tells apart the ranks at one URL."""
        return self.url if self.rank is None else f"{self.url}#{self.rank}"

    def each_rank(self, ranks: int) -> list[Self]:
        if ranks <= 1:
            return [self]
        return [msgspec.structs.replace(self, name=f"{self.name}#{rank}", rank=rank) for rank in range(ranks)]


class Lora(msgspec.Struct, frozen=True):
    name: str
    path: str
    """Where the workers find it. Empty until it is there."""

    @property
    def id(self) -> str:
        """Its name in an engine. Another source under the same served name shares no cache with it."""
        return "lora-" + hashlib.sha256(f"{self.name} {self.path}".encode()).hexdigest()[:16]


class Canary(msgspec.Struct, frozen=True):
    revision: str
    stable: str
    percent: int


class Deployment(msgspec.Struct, frozen=True):
    model: str
    workers: tuple[WorkerEntry, ...]
    token: str
    aliases: tuple[str, ...] = ()
    min_tokens: int = 1024
    prefill_ahead: bool = True
    ttl_s: int = 3600
    rules: Rules = msgspec.field(default_factory=Rules)
    expects_workers: bool = True
    """False while no decode worker is ready or on its way."""
    max_wait_for_room_s: float = 120
    task: Task = "generate"
    adapters: tuple[Lora, ...] = ()
    fallback: str | None = None
    canary: Canary | None = None
    max_wait_for_worker_s: float = 0
    waiting_for: str = "a worker to start"
    """What a team is told while no worker is ready."""
    autoscaled: bool = False
    """Routers tell the operator of their demand for it."""

    @property
    def id(self) -> str:
        """For Redis keys. A name can pass to another namespace, which must not inherit what was found under it."""
        return f"{self.model}:{hashlib.sha256(self.token.encode()).hexdigest()[:16]}"

    @property
    def names(self) -> tuple[str, ...]:
        return (self.model, *self.aliases, *(lora.name for lora in self.adapters))

    def storing_no_more_than(self, other: Self) -> Self:
        """For a request that was meant for the other."""
        rules = dataclasses.replace(self.rules, restore=self.rules.restore and other.rules.restore)
        return msgspec.structs.replace(self, rules=rules, ttl_s=min(self.ttl_s, other.ttl_s))

    def adapter(self, name: str) -> Lora | None:
        return next((lora for lora in self.adapters if lora.name == name), None)

    @property
    def namespace(self) -> str:
        """Known only from its workers' names."""
        return self.workers[0].name.rpartition("/")[0] if self.workers else ""

    @property
    def home_count(self) -> int:
        return sum(entry.duty == "home" for entry in self.workers)

    @classmethod
    def of(
        cls,
        resource: ModelDeployment,
        names: Sequence[str],
        workers: Iterable[WorkerEntry],
        token: str,
        adapters: Iterable[Lora] = (),
    ) -> Self:
        spec = resource.spec
        return cls(
            model=names[0],
            workers=tuple(workers),
            token=token,
            aliases=tuple(names[1:]),
            min_tokens=spec.prefill.min_tokens if spec.prefill else 0,
            prefill_ahead=spec.checkpoints.prefill_ahead,
            ttl_s=math.ceil(spec.checkpoints.ttl_s),
            rules=Rules(**spec.reasoning.model_dump(), template_kwargs=spec.model.template_kwargs),
            max_wait_for_room_s=to_seconds(spec.checkpoints.max_wait_for_room),
            task=spec.model.task,
            adapters=tuple(adapters),
            fallback=spec.model.fallback,
            expects_workers=spec.decode.replicas > 0,
            autoscaled=spec.is_autoscaled,
            max_wait_for_worker_s=to_seconds(spec.model.max_wait_for_worker),
        )


class Limits(msgspec.Struct, frozen=True, rename="camel"):
    requests_per_minute: int | None = None
    uncached_input_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    concurrent_requests: int | None = None
    tokens_per_month: int | None = None


class TeamEntry(msgspec.Struct, frozen=True):
    name: str
    key_digests: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    limits: Limits = Limits()
    key_names: tuple[str, ...] = ()
    """In the order of `key_digests`. A catalog of 0.1.0 has none."""

    @property
    def caller(self) -> str:
        """Whose share of a router's time and memory its requests take."""
        return self.name

    def is_granted(self, *names: str) -> bool:
        return not {"*", *names}.isdisjoint(self.models)

    def usable_names(self, deployment: Deployment) -> list[str]:
        """Any of a model's names grants them all. An adapter is granted by its own alone."""
        own = [deployment.model, *deployment.aliases]
        return own * self.is_granted(*own) + [lora.name for lora in deployment.adapters if self.is_granted(lora.name)]

    def usable_models(self, deployment: Deployment) -> list[str]:
        """Without aliases: the names that records and metrics carry."""
        return [name for name in self.usable_names(deployment) if name not in deployment.aliases]

    def may_use(self, deployment: Deployment) -> bool:
        """The model, or one of its adapters."""
        return self.is_granted(*deployment.names)


ADMIN = TeamEntry("_admin", models=("*",))
"""No Team can have this name, so the admin shares no cache with one."""


class Catalog(msgspec.Struct, frozen=True, dict=True):
    deployments: tuple[Deployment, ...]
    teams: tuple[TeamEntry, ...] = ()
    unknown: tuple[str, ...] = ()
    """Models whose entries the operator has yet to read back from Redis. Only its own answer has any."""

    @cached_property
    def by_name(self) -> dict[str, Deployment]:
        """An entry that was kept from an earlier catalog comes last, and so loses a name that has moved."""
        return {name: one for one in reversed(self.deployments) for name in one.names}

    def completed_from(self, earlier: Iterable[Deployment]) -> "Catalog":
        kept = (one for one in earlier if one.model in self.unknown)
        return Catalog((*self.deployments, *kept), self.teams)


def key_digest(key: str) -> str:
    """A Secret that was made from a file ends with a newline, which no header can carry."""
    return hashlib.sha256(key.strip().encode()).hexdigest()


async def publish_catalog(connection: Connection, catalog: Catalog) -> None:
    async with connection.attempt():
        await connection.redis.set(_KEY, msgspec.json.encode(catalog))


async def confirm_catalog(connection: Connection) -> None:
    """Tells the routers, for a few seconds, that the stored one is the newest."""
    async with connection.attempt():
        await connection.redis.set(_CONFIRMED, 1, ex=CONFIRMED_S)


async def read_catalog(connection: Connection) -> tuple[Catalog | None, bool]:
    """With whether it is confirmed. It is not in a Redis that is just back, or that the operator cannot write."""
    async with connection.attempt():
        document, confirmed = await connection.redis.mget(_KEY, _CONFIRMED)
    return (decode_catalog(document), bool(confirmed)) if document else (None, False)


@lru_cache(maxsize=1)
def decode_catalog(document: str | bytes) -> Catalog | None:
    """An entry that this release cannot read is left out, so that it costs no other entry its service."""
    try:
        parts = msgspec.json.decode(document)
        for deployment in parts["deployments"]:
            deployment["workers"] = _readable(deployment.get("workers"), WorkerEntry)
        deployments, teams = _readable(parts["deployments"], Deployment), _readable(parts.get("teams"), TeamEntry)
        return Catalog(deployments, teams, tuple(parts.get("unknown", ())))
    except (msgspec.DecodeError, RecursionError, AttributeError, KeyError, TypeError) as error:
        log.error("the catalog cannot be read, so the last one stays in use: %r", error)
        return None


def _readable(entries: Iterable[dict[str, object]] | None, kind: type[_Entry]) -> tuple[_Entry, ...]:
    found = []
    for entry in entries or ():
        try:
            found.append(msgspec.convert(entry, kind))
        except msgspec.ValidationError as error:
            log.error("the catalog's entry %s is left out: %s", entry.get("name") or entry.get("model"), error)
    return tuple(found)
