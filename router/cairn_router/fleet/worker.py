"""One worker as this router sees it: its health, its load and its policy."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from cairn_engines.adapter import Adapter
from cairn_engines.client import FAILURES, ServerError
from cairn_engines.encoder import EncoderAdapter
from cairn_engines.pending_calls import is_silence
from cairn_engines.wire import Status, within_bounds
from cairn_prompt import Json
from cairn_prompt.history import History
from cairn_prompt.policy import Policy
from cairn_router.fleet.concurrency import Concurrency
from cairn_router.fleet.health import Health
from cairn_router.fleet.load import Load
from cairn_router.fleet.templates import TemplateProbe, Templates
from cairn_router.fleet.trial import send_trial
from cairn_store.catalog import Deployment, WorkerEntry
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.findings import Findings, publish_findings

log = logging.getLogger(__name__)

PROBE_TIMEOUT_S = 5
_PROBE_S = {True: 1.0, False: 0.2}
SILENT = Status(model="")
_UNPROBED = (
    "The reasoning policy sets no switch of its chat template, which cannot be probed. The router's log says why."
)
_UNVOUCHED = "Its process may be new, and no operator is there to say that its address has not passed to another pod."


@dataclass(eq=False)
class Worker:
    entry: WorkerEntry
    deployment: Deployment
    engine: Adapter
    load: Load = field(default_factory=Load)
    concurrency: Concurrency = field(default_factory=Concurrency)
    health: Health = field(default_factory=Health)
    status: Status = SILENT
    """From its last successful probe."""
    probe: TemplateProbe | None = None
    """What its chat template does with reasoning."""
    ready: bool = False
    probed: bool = False
    learning: bool = False
    """It answers, and will be ready once its chat template has been probed."""
    listed: bool = True
    """It is in the catalog. A worker that has left is watched until its requests have ended."""
    partners: list["Worker"] = field(default_factory=list, repr=False)
    """For one half of a pair, the workers that can be the other."""
    restarts: int = 0
    """That this router has seen."""
    restarted_at: float | None = None
    up_since: float = -math.inf
    """When it last came back, or restarted. This and `probed_at` are on the monotonic clock."""
    probed_at: float = -math.inf
    """When the last probe that it answered was sent."""
    _is_unvouched: bool = False
    _testing: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def boot(self) -> str:
        return self.status.boot

    @property
    def encoder(self) -> EncoderAdapter | None:
        return self.engine if isinstance(self.engine, EncoderAdapter) else None

    @property
    def able(self) -> bool:
        return self.ready and (not self.entry.paired or any(partner.ready for partner in self.partners))

    @property
    def in_service(self) -> bool:
        return self.able and not self.health.ejected

    @property
    def busy(self) -> bool:
        return bool(self.load.queued_tokens or self.load.slot_wait_s(self.status))

    def policy(self, deployment: Deployment) -> Policy:
        probed = self.probe.probed if self.probe else None
        return Policy(deployment.rules, probed.template if probed else None)

    async def count_tokens(self, deployment: Deployment, chat: Json) -> int | None:
        """Under the policy, but with nothing restored. None if its engine cannot render. Raises `FAILURES`."""
        if (renderer := self.engine.renderer) is None:
            return None
        self.check_vouched()
        history = History(self.policy(deployment), chat | {"model": self.entry.model or deployment.model})
        async with self.health.pending.unless_hung():
            return await renderer.count_tokens(await renderer.apply_template(history.request()))

    @property
    def note(self) -> str | None:
        """Why it gets no work, or lacks a feature."""
        if self._is_unvouched:
            return _UNVOUCHED
        if self.health.ejected:
            return "It is ejected for now, because it failed three requests in a row, and then the router's own test."
        if self.ready and not self.able:
            return "It gets no work, because it is one half of a pair, and no worker of the other role is ready."
        if trouble := self.load.transfer_trouble:
            return f"Turns go straight to it, because {trouble}."
        return self._features_off or None

    @property
    def _features_off(self) -> str:
        if self.ready and self.entry.role == "prefill" and not (self.engine.shares_state or self.entry.paired):
            return "It gets no work, because it cannot hand state over. That takes vLLM with NIXL, or a SGLang pair."
        probed = self.probe and self.probe.probed
        unprobed = probed and self.engine.renderer and probed.template is None
        return " ".join(filter(None, [self.status.note, _UNPROBED if unprobed else ""]))

    def mark_down(self, cause: BaseException) -> None:
        """It stays down until it answers a probe."""
        if self.ready and self.entry.state != "draining":
            log.warning("%s is down: %s", self.name, str(cause) or "it does not answer")
        self.ready = False

    def count_failure(self) -> None:
        """Call this when it cuts a stream, or fails a request that another worker then serves."""
        if self.ready and self.health.count_failure() and (self._testing is None or self._testing.done()):
            self._testing = asyncio.create_task(self._eject_if_broken())

    async def _eject_if_broken(self) -> None:
        """A request can fail on a sound worker as often as its client retries it, so only the router's own decides."""
        home = decode = self
        if self.entry.paired:
            if not (partners := [partner for partner in self.partners if partner.in_service]):
                return
            home, decode = sorted([self, random.choice(partners)], key=lambda half: half.entry.role, reverse=True)
        suspects = [home]
        try:
            async with home.health.pending.unless_hung(), decode.health.pending.unless_hung():
                model, partner = self.entry.model or self.deployment.model, decode.entry.address
                await send_trial(
                    home.engine, model, partner if self.entry.paired else None, lambda: suspects.append(decode)
                )
        except FAILURES as error:
            one = decode if decode.health.hung else suspects[-1]
            log.warning("%s is ejected for %d s, because it fails requests: %r", one.name, one.health.eject(), error)
        else:
            self.health.served()

    def check_vouched(self) -> None:
        """Just before a prompt goes to it. A request that was queued or placed earlier has not seen its last probe."""
        if self._is_unvouched:
            raise ServerError(503, _UNVOUCHED)

    async def watch(self, templates: Templates, connection: Connection, is_catalog_stale: Callable[[], bool]) -> None:
        logged = ""
        while self.listed or self.health.pending:
            if self._testing and not self.listed:  # It counts as pending, and need never end.
                self._testing.cancel()
            try:
                asked_at = time.monotonic()
                async with asyncio.timeout(PROBE_TIMEOUT_S):
                    status = within_bounds(await self.engine.status())
                restarted = (self.status.run or self.boot) not in ("", status.run or status.boot)
                is_known = self.ready or (self.boot and not self.status.anonymous)
                self._is_unvouched = (restarted or not is_known) and is_catalog_stale()
                self.check_vouched()
                self.health.heard()
                if not self.ready and not self.entry.revision:
                    self.probe = None
                if self.entry.duty == "home" and not self.encoder:
                    self.learning = True
                    self.probe = await templates.learn(self.deployment, self.entry, self.engine.renderer)
                if restarted:
                    self.restarts, self.restarted_at = self.restarts + 1, time.time()
                if restarted or not self.ready:
                    self.up_since = asked_at
                self.status, self.ready, self.probed_at = status, True, asked_at
                self.concurrency.resize(status)
                findings = Findings(bool(self.load.transfer_trouble), self._features_off)
                if any(findings):
                    with suppress(StoreUnavailable):
                        await publish_findings(connection, self.deployment.id, self.entry.revision, findings)
            except Exception as error:  # Whatever it is, a watch that ended would leave the worker out for good.
                self.mark_down(error)
                if is_silence(error):
                    self.health.unheard()
                elif is_catalog_stale():  # Another deployment's worker would refuse the token.
                    self._is_unvouched = True
                if self.learning and (cause := str(error) or "it does not answer") != logged:
                    log.warning("%s gets no work until its chat template is probed: %s", self.name, logged := cause)
            self.probed, self.learning = True, False
            await asyncio.sleep(_PROBE_S[self.ready])
