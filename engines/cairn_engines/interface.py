"""What an engine provides. The router, the operator and `cairn up` know engines only through this."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from cairn_crds.model_deployment import Role
from cairn_engines.adapter import Adapter
from cairn_engines.client import Client, Session
from cairn_engines.models import ListedModel
from cairn_engines.reserved import Reserved
from cairn_engines.runtime import Runtime
from cairn_store.connection import Connection


@dataclass(frozen=True)
class Target:
    """One server, and what an adapter needs to work with it."""

    name: str
    url: str
    token: str
    session: Session
    redis: Connection
    peers: Mapping[str, Adapter]
    """The adapters of all the router's workers, by `WorkerEntry.address`."""
    rank: int | None = None
    """The data-parallel rank that all its requests are for."""

    def client(self) -> Client:
        return Client(self.session, self.url, self.token)


@dataclass(frozen=True)
class Identity:
    """What `cairn route` learns from a server."""

    model: str
    revision: str = ""
    ranks: int = 1
    half: Role | None = None
    """Which half of a pair it is, if it cannot serve alone."""


@dataclass(frozen=True)
class Engine:
    kind: str
    """Names it in the catalog."""
    connect: Callable[[Target], Adapter]
    """Makes the adapter through which the router sends requests to one server."""
    identify: Callable[[Client, ListedModel], Awaitable[Identity | None]]
    """For `cairn route`: what a server that lists this model is, or None if it runs another engine."""
    reserved: Reserved = field(default_factory=Reserved)
    """The request fields that a caller may not set."""
    transfers_kv: bool = False
    """Its servers can be prefill workers without being one half of a pair."""
    runtime: Runtime | None = None
    """How Cairn starts its workers. Without one, it serves only under `cairn route`."""
