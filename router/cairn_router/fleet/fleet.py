"""The workers in the catalog, and which of them can take a turn."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

from cairn_engines.adapter import Adapter
from cairn_engines.client import Session
from cairn_engines.encoder import EncoderAdapter
from cairn_engines.interface import Target
from cairn_engines.registry import ENGINES
from cairn_router.fleet.load import Load
from cairn_router.fleet.speeds import PoolSpeeds
from cairn_router.fleet.templates import Templates
from cairn_router.fleet.worker import SILENT, Worker
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_store.catalog import Catalog, Deployment, Duty, TeamEntry, WorkerEntry
from cairn_store.connection import Connection

log = logging.getLogger(__name__)

_LEARNING_POLL_S = 0.05
_MAX_SETTLING_S = 15


class Fleet:
    def __init__(self, session: Session, connection: Connection) -> None:
        self._session, self._connection = session, connection
        self._templates = Templates(connection)
        self.catalog: Catalog | None = None
        self.is_stale = False
        """No operator vouches for the catalog now."""
        self.stale_models: Sequence[str] = ()
        """Nor for the entries of these, which the operator has yet to read back from Redis."""
        self._first_catalog_at = math.inf
        self.teams_by_key: dict[str, TeamEntry] = {}
        self.awaited: list[str] = []
        """Servers that belong in the catalog, and have not yet said what they serve."""
        self.asked_at: dict[str, float] = {}
        """When each autoscaled model was last asked for, on the monotonic clock. That wakes one with no workers."""
        self._workers: dict[str, Worker] = {}
        self._peers: WeakValueDictionary[str, WeakValueDictionary[str, Adapter]] = WeakValueDictionary()
        """By token and address, since an address passes from one model's pod to another's."""
        self._speeds: WeakValueDictionary[tuple[str, str, Duty], PoolSpeeds] = WeakValueDictionary()
        self._watches: set[asyncio.Task[None]] = set()

    def adopt(self, catalog: Catalog) -> None:
        """A worker that stays at its address keeps its health and load."""
        workers = {}
        for deployment in catalog.deployments:
            for entry in deployment.workers:
                if entry.kind not in ENGINES:
                    log.error("%s gets no work, because this router does not know %r", entry.name, entry.kind)
                    continue
                worker = self._workers.get(entry.name)
                if worker and _reach(worker.entry, worker.deployment) == _reach(entry, deployment):
                    worker.entry, worker.deployment = entry, deployment
                else:
                    speeds = self._speeds.setdefault((deployment.model, entry.revision, entry.duty), PoolSpeeds())
                    worker = Worker(entry, deployment, self._connect(entry, deployment.token), Load(pool=speeds))
                    watching = worker.watch(self._templates, self._connection, partial(self._is_stale, worker))
                    self._watches.add(watch := asyncio.create_task(watching))
                    watch.add_done_callback(self._watches.discard)
                workers[entry.name] = worker
            _introduce_pairs([workers[entry.name] for entry in deployment.workers if entry.name in workers])
        for name, worker in self._workers.items():
            worker.listed = workers.get(name) is worker
        self.catalog, self._workers = catalog, workers
        self._first_catalog_at = min(self._first_catalog_at, time.monotonic())
        self.teams_by_key = {digest: team for team in catalog.teams for digest in team.key_digests}

    def close(self) -> None:
        for watch in self._watches:
            watch.cancel()

    @property
    def deployments(self) -> tuple[Deployment, ...]:
        return self.catalog.deployments if self.catalog else ()

    @property
    def teams(self) -> tuple[TeamEntry, ...]:
        return self.catalog.teams if self.catalog else ()

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers.values())

    def deployment(self, model: str, team: TeamEntry) -> Deployment:
        """To a team, a model that is not its own does not exist."""
        if deployment := self._usable(model, team):
            return deployment
        if not self.deployments and (self.catalog is None or self.awaited):
            raise unavailable(f"The router is not ready: {self.not_ready()}.")
        usable = (name for one in self.deployments for name in team.usable_models(one))
        served = ", ".join(usable) or "none"
        raise ApiError(
            404, f"The model {model[:200]!r} is not served for this key. These are: {served}.", "model_not_found"
        )

    def deployment_now(self, was: Deployment, model: str, team: TeamEntry) -> Deployment | None:
        """For a request that came under an earlier catalog. Another deployment's owner must not see it."""
        current = self._usable(model, team)
        return current.storing_no_more_than(was) if current and current.token == was.token else None

    def worker(self, name: str) -> Worker | None:
        return self._workers.get(name)

    def recorded(self, name: str, deployment: Deployment) -> Worker | None:
        """The worker that a record names. Records of release 0.1.0 name a pod without its namespace."""
        return self.worker(name) or self.worker(f"{deployment.namespace}/{name}")

    def pool(self, deployment: Deployment, duty: Duty, revision: str | None = None) -> list[Worker]:
        """The workers that can take a turn now. Ejected ones are better than none."""
        members = self.members(deployment, duty, revision)
        return [worker for worker in members if worker.in_service] or [worker for worker in members if worker.able]

    async def home_pool(self, deployment: Deployment, revision: str | None) -> list[Worker]:
        """Kubernetes calls a new revision ready before the routers have probed it, so a turn waits for that."""
        while not (pool := self.pool(deployment, "home", revision)):
            homes = self.members(deployment, "home", revision)
            partners = (partner for home in homes for partner in home.partners)
            if not any(one.learning or not one.probed for one in chain(homes, partners)):
                break
            await asyncio.sleep(_LEARNING_POLL_S)
        return pool

    def not_ready(self) -> str | None:
        """Why the router is not ready, or None once every worker has answered."""
        silent = self.awaited + [worker.name for worker in self._workers.values() if worker.status is SILENT]
        if silent:
            return f"no answer yet from {', '.join(silent)}"
        return None if self.catalog else "it has no catalog yet"

    def refusal(self) -> str | None:
        """Why some model's reasoning policy cannot be met."""
        refusals = ((one.deployment.model, one.policy(one.deployment).refusal) for one in self._workers.values())
        return next((f"{model}: {refusal}" for model, refusal in refusals if refusal), None)

    def not_settled(self) -> str | None:
        """Why the router cannot yet tell which workers are up, or None once it has asked each."""
        if self.catalog is None:
            return "it has no catalog yet"
        # One model's workers may be slow on purpose. Its own requests wait for them in `home_pool`.
        if time.monotonic() > self._first_catalog_at + _MAX_SETTLING_S:
            return None
        return None if all(worker.probed for worker in self._workers.values()) else "it is probing the workers"

    def members(self, deployment: Deployment, duty: Duty, revision: str | None) -> list[Worker]:
        """A candidate counts only if its revision is named."""

        def wanted(entry: WorkerEntry) -> bool:
            return entry.revision == revision and entry.state != "draining" if revision else entry.state == "serving"

        workers = filter(None, (self.worker(entry.name) for entry in deployment.workers))
        # A turn that has waited comes with an old catalog's deployment, whose worker may serve another model by now.
        own = (one for one in workers if deployment.model in (one.deployment.model, *one.deployment.aliases))
        return [
            worker
            for worker in own
            if (worker.entry.duty, worker.entry.task) == (duty, deployment.task) and wanted(worker.entry)
        ]

    def _usable(self, model: str, team: TeamEntry) -> Deployment | None:
        deployment = self.catalog.by_name.get(model) if self.catalog else None
        return deployment if deployment and model in team.usable_names(deployment) else None

    def _is_stale(self, worker: Worker) -> bool:
        return self.is_stale or worker.deployment.model in self.stale_models

    def _connect(self, entry: WorkerEntry, token: str) -> Adapter:
        peers = self._peers.setdefault(token, WeakValueDictionary())
        target = Target(entry.name, entry.url, token, self._session, self._connection, peers, entry.rank)
        if entry.task != "generate":
            return EncoderAdapter(target.client(), reranks=entry.task == "rerank")
        adapter = peers[entry.address] = ENGINES[entry.kind].connect(target)
        return adapter


def _reach(entry: WorkerEntry, deployment: Deployment) -> object:
    """What a worker's adapter was made from."""
    return entry.address, entry.task, deployment.token


def none_ready(deployment: Deployment) -> str:
    """What a request is told when `home_pool` is empty."""
    paired = any(entry.paired for entry in deployment.workers)
    awaited = (
        f" The model is waiting for {deployment.waiting_for}."
        if deployment.expects_workers and deployment.max_wait_for_worker_s
        else ""
    )
    return f"No {'pair of a prefill and a ' * paired}decode worker of {deployment.model} is ready.{awaited}"


def _introduce_pairs(workers: list[Worker]) -> None:
    """Among one model's workers, each half of a pair learns of the other halves of its revision."""
    halves: defaultdict[tuple[str, str, Duty], list[Worker]] = defaultdict(list)
    for worker in workers:
        if (entry := worker.entry).paired:
            worker.partners = halves[entry.kind, entry.revision, "helper" if entry.duty == "home" else "home"]
            if entry.state != "draining":
                halves[entry.kind, entry.revision, entry.duty].append(worker)
