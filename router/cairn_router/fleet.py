"""The workers in the catalog, with their health and load."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import aiohttp

from cairn_crds.model_deployment import Role
from cairn_prompt.policy import Policy
from cairn_router.engines.cairn import CairnEngine
from cairn_router.engines.engine import Engine
from cairn_router.engines.llamacpp import LlamaCppEngine
from cairn_router.engines.openai import OpenAiEngine
from cairn_router.engines.vllm.engine import VllmEngine
from cairn_router.engines.vllm.server import VllmServer
from cairn_router.errors import ApiError, unavailable
from cairn_router.line import Line
from cairn_router.load import Load, places
from cairn_router.placement import Candidate
from cairn_router.templates import Finding, Templates
from cairn_store.catalog import Catalog, Deployment, TeamEntry, WorkerEntry
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.seats import Seats
from cairn_store.trails import Trails
from cairn_store.transfers import publish_slow_transfers
from cairn_worker.client import Client
from cairn_worker.llamacpp import LlamaCpp
from cairn_worker.wire import Status

log = logging.getLogger(__name__)

PROBE_TIMEOUT_S = 5
_PROBE_S = {True: 1.0, False: 0.2}
_LEARNING_POLL_S = 0.05
_SILENT = Status(model="")


@dataclass(eq=False)
class Worker:
    entry: WorkerEntry
    deployment: Deployment
    engine: Engine
    load: Load = field(default_factory=Load)
    line: Line = field(default_factory=Line)
    status: Status = _SILENT
    """The last that it gave."""
    finding: Finding | None = None
    """About its chat template."""
    ready: bool = False
    probed: bool = False
    learning: bool = False
    """It answers, and will be ready once its chat template has been probed."""

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def boot(self) -> str:
        return self.status.boot

    @property
    def busy(self) -> bool:
        return bool(self.load.queued_tokens or self.load.slot_wait_s(self.status))

    def policy(self, deployment: Deployment) -> Policy:
        probed = self.finding.probed if self.finding else None
        return Policy(deployment.rules, probed.template if probed else None)

    def candidate(self) -> Candidate:
        load = self.load
        return Candidate(
            self.name,
            load.prefill_tokens_per_s.value,
            load.queued_tokens,
            load.slot_wait_s(self.status),
            load.fetch_tokens_per_s.value if self.engine.shares_state and load.handover_pays else None,
            self.status.free_tokens,
            load.seconds_per_request.value,
        )

    @property
    def note(self) -> str | None:
        """Why it takes no part in hand-overs."""
        if self.ready and self.entry.role == "prefill" and not self.engine.shares_state:
            return "It gets no work, because it cannot hand state over. That takes vLLM with the NIXL connector."
        if trouble := self.load.handover_trouble:
            return f"Turns go straight to it, because {trouble}."
        return None

    def mark_down(self, cause: BaseException) -> None:
        """Until it answers a probe."""
        if self.ready and self.entry.state != "draining":
            log.warning("%s is down: %s", self.name, str(cause) or "it does not answer")
        self.ready = False

    async def watch(self, templates: Templates, connection: Connection) -> None:
        said = ""
        while True:
            try:
                async with asyncio.timeout(PROBE_TIMEOUT_S):
                    status = await self.engine.status()
                if not self.ready and not self.entry.revision:
                    self.finding = None
                if self.entry.role == "decode":
                    self.learning = True
                    self.finding = await templates.learn(self.deployment, self.entry, self.engine.renderer)
                self.status, self.ready = status, True
                self.line.resize(places(status, self.line.served))
                if self.load.handover_trouble:
                    with suppress(StoreUnavailable):
                        await publish_slow_transfers(connection, self.deployment.model, self.entry.revision)
            except Exception as error:  # Whatever it is, a watch that ended would leave the worker out for good.
                self.mark_down(error)
                if self.learning and (cause := str(error) or "it does not answer") != said:
                    log.warning("%s gets no work until its chat template is probed: %s", self.name, said := cause)
            self.probed, self.learning = True, False
            await asyncio.sleep(_PROBE_S[self.ready])


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, connection: Connection) -> None:
        self._session, self._connection = session, connection
        self._templates = Templates(connection)
        self.catalog: Catalog | None = None
        self.teams_by_key: dict[str, TeamEntry] = {}
        self.awaited: list[str] = []
        """Servers that belong in the catalog, and have not yet said what they serve."""
        self._workers: dict[str, Worker] = {}
        self._vllm_servers: WeakValueDictionary[str, VllmServer] = WeakValueDictionary()
        self._watches: dict[tuple[str, str, str], asyncio.Task[None]] = {}

    def adopt(self, catalog: Catalog) -> None:
        """A worker that stays at its address keeps its health and load."""
        workers, watches = {}, {}
        for deployment in catalog.deployments:
            for entry in deployment.workers:
                key = (entry.name, entry.url, deployment.token)
                if key in self._watches:
                    worker, watches[key] = self._workers[entry.name], self._watches.pop(key)
                    worker.entry, worker.deployment = entry, deployment
                else:
                    worker = Worker(entry, deployment, self._engine(entry, deployment.token))
                    watches[key] = asyncio.create_task(worker.watch(self._templates, self._connection))
                workers[entry.name] = worker
        self.close()
        self.catalog, self._workers, self._watches = catalog, workers, watches
        self.teams_by_key = {digest: team for team in catalog.teams for digest in team.key_digests}

    def close(self) -> None:
        for watch in self._watches.values():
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
        usable = list(filter(team.may_use, self.deployments))
        for deployment in usable:
            if model == deployment.model or model in deployment.aliases:
                return deployment
        if not self.deployments and (self.catalog is None or self.awaited):
            raise unavailable(f"The router is not ready: {self.not_ready()}.")
        served = ", ".join(deployment.model for deployment in usable) or "none"
        raise ApiError(
            404, f"The model {model[:200]!r} is not served for this key. These are: {served}.", "model_not_found"
        )

    def worker(self, name: str) -> Worker | None:
        return self._workers.get(name)

    def pool(self, deployment: Deployment, role: Role, revision: str | None = None) -> list[Worker]:
        """The workers that can take a turn now."""
        return [worker for worker in self._members(deployment, role, revision) if worker.ready]

    async def decode_pool(self, deployment: Deployment, revision: str | None) -> list[Worker]:
        """Kubernetes calls a new revision ready before the routers have probed it, so a turn waits for that."""
        while not (pool := self.pool(deployment, "decode", revision)):
            if not any(one.learning or not one.probed for one in self._members(deployment, "decode", revision)):
                break
            await asyncio.sleep(_LEARNING_POLL_S)
        return pool

    def not_ready(self) -> str | None:
        """Why the router is not ready, or None once every worker has answered."""
        silent = self.awaited + [worker.name for worker in self._workers.values() if worker.status is _SILENT]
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
        return None if all(worker.probed for worker in self._workers.values()) else "it is probing the workers"

    def _members(self, deployment: Deployment, role: Role, revision: str | None) -> list[Worker]:
        """A candidate counts only if its revision is named."""

        def wanted(entry: WorkerEntry) -> bool:
            return entry.revision == revision and entry.state != "draining" if revision else entry.state == "serving"

        workers = filter(None, (self.worker(entry.name) for entry in deployment.workers))
        return [worker for worker in workers if worker.entry.role == role and wanted(worker.entry)]

    def _engine(self, entry: WorkerEntry, token: str) -> Engine:
        match entry.kind:
            case "cairn":
                return CairnEngine(Client(self._session, entry.url, token), LlamaCpp(self._session, entry.url, token))
            case "llamacpp":
                return LlamaCppEngine(LlamaCpp(self._session, entry.url, token), Seats(self._connection, entry.name))
            case "vllm":
                trails = Trails(self._connection)
                server = self._vllm_servers[entry.url] = VllmServer(self._session, entry.url, token, trails)
                return VllmEngine(server, self._vllm_servers, trails)
            case "openai":
                return OpenAiEngine(Client(self._session, entry.url, token))
