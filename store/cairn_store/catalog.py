"""The catalog: what is served, and by which workers. It is one document, replaced whole."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec

from cairn_crds.model_deployment import ModelDeployment, Role
from cairn_prompt.policy import Rules
from cairn_store.connection import PREFIX, Connection

_KEY = PREFIX + "catalog"


class WorkerEntry(msgspec.Struct, frozen=True):
    name: str
    url: str
    role: Role
    revision: str
    kind: Literal["cairn", "llamacpp", "vllm", "openai"]
    """The API that it speaks."""
    state: Literal["candidate", "serving", "draining"] = "serving"
    model: str | None = None
    """The name that it was started with, which a rollout may be changing."""


class Deployment(msgspec.Struct, frozen=True):
    model: str
    workers: tuple[WorkerEntry, ...]
    token: str
    aliases: tuple[str, ...] = ()
    min_tokens: int = 1024
    prefill_ahead: bool = True
    ttl_s: int = 3600
    rules: Rules = msgspec.field(default_factory=Rules)

    @classmethod
    def of(cls, resource: ModelDeployment, names: Sequence[str], workers: Iterable[WorkerEntry], token: str) -> Self:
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
        )


class Limits(msgspec.Struct, frozen=True, rename="camel"):
    requests_per_minute: int | None = None
    uncached_input_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    concurrent_requests: int | None = None


class TeamEntry(msgspec.Struct, frozen=True):
    name: str
    key_digests: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    limits: Limits = Limits()

    def may_use(self, deployment: Deployment) -> bool:
        return not {"*", deployment.model, *deployment.aliases}.isdisjoint(self.models)


class Catalog(msgspec.Struct, frozen=True):
    deployments: tuple[Deployment, ...]
    teams: tuple[TeamEntry, ...] = ()


def key_digest(key: str) -> str:
    """A Secret that was made from a file ends with a newline, which no header can carry."""
    return hashlib.sha256(key.strip().encode()).hexdigest()


async def publish_catalog(connection: Connection, catalog: Catalog) -> None:
    with connection.attempt():
        await connection.redis.set(_KEY, msgspec.json.encode(catalog))


async def read_catalog(connection: Connection) -> Catalog | None:
    with connection.attempt():
        document = await connection.redis.get(_KEY)
    return msgspec.json.decode(document, type=Catalog) if document else None
