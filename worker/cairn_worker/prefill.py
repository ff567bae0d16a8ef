"""Bringing a slot to a prompt's last boundary with the least computing.

In order: join work that is under way, fetch from a peer, hand over to a prefill worker, and compute the rest.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from cairn_worker.llamacpp import LlamaCpp
from cairn_worker.peers import Peers
from cairn_worker.slots import Slot, Slots
from cairn_worker.snapshot import pack
from cairn_worker.store import SnapshotStore
from cairn_worker.wire import Plan, Prompt, Report

BATCH_TOKENS = 512


@dataclass(eq=False)
class Job:
    """A snapshot that is being made."""

    team: str
    packed: bytes
    end: int
    reached: int
    report: Report
    """Its owner's, which shows how much of it was fetched and not computed."""
    over: asyncio.Event = field(default_factory=asyncio.Event)


Progress = dict[Job, int]


class Prefiller:
    def __init__(self, engine: LlamaCpp, store: SnapshotStore, slots: Slots, peers: Peers) -> None:
        self._engine, self._store, self._slots, self._peers = engine, store, slots, peers
        self._jobs: set[Job] = set()

    def progress(self) -> Progress:
        """Taken as a request arrives: what these jobs compute from then on, the request has waited for."""
        return {job: job.reached for job in self._jobs}

    @asynccontextmanager
    async def prefilled(
        self, plan: Plan, prompt: Prompt, on_arrival: Progress, *, alone: bool = False, background: bool = False
    ) -> AsyncIterator[tuple[Slot, Report]]:
        packed = pack(prompt.tokens)
        report = Report(cached_tokens=len(prompt.tokens))
        async with AsyncExitStack() as lease:
            with self._store.needing(plan.team, packed):
                await self._join(plan.team, packed, on_arrival, report)
                with self._announce(plan.team, prompt, packed, report) as jobs:
                    await self._gather(plan, prompt, packed, report)
                    slot = await lease.enter_async_context(self._slots.lease(plan.team, packed, alone=alone))
                    held = await self._slots.resume(slot, plan, packed)
                    for job in jobs:
                        if job.end > held:
                            await self._compute(slot, prompt, job, held, report, background)
                            await self._slots.save(slot, plan, job.packed, anchor=job.end in prompt.anchors)
                            held = job.end
                        self._finish(job)
            yield slot, report

    def _held(self, team: str, packed: bytes) -> int:
        return len(self._store.longest(team, packed) or ())

    async def _join(self, team: str, packed: bytes, on_arrival: Progress, report: Report) -> None:
        progress = self.progress() | on_arrival
        while progress:
            held = self._held(team, packed)
            useful = [job for job in progress if job.team == team and job.end >= held and packed.startswith(job.packed)]
            if not useful:
                return
            for job in useful:
                await job.over.wait()
                report.cached_tokens = min(report.cached_tokens, max(progress[job], job.report.cached_tokens))
            progress = self.progress()

    @contextmanager
    def _announce(self, team: str, prompt: Prompt, packed: bytes, report: Report) -> Iterator[list[Job]]:
        held = self._held(team, packed)
        jobs = [Job(team, pack(prompt.tokens[:end]), end, held, report) for end in prompt.boundaries if end > held]
        self._jobs.update(jobs)
        try:
            yield jobs
        finally:
            for job in jobs:
                self._finish(job)

    def _finish(self, job: Job) -> None:
        self._jobs.discard(job)
        job.over.set()

    async def _gather(self, plan: Plan, prompt: Prompt, packed: bytes, report: Report) -> None:
        for url in plan.peers:
            await self._peers.fetch(url, plan, prompt.tokens, self._held(plan.team, packed), report)
        held = self._held(plan.team, packed)
        missing = len(prompt.tokens) + 1 - held
        if plan.handover and missing >= plan.handover.min_tokens and held < max(prompt.boundaries, default=0):
            await self._peers.hand_over(plan.handover, plan, prompt, report)

    async def _compute(self, slot: Slot, prompt: Prompt, job: Job, held: int, report: Report, background: bool) -> None:
        # The engine fills each batch from its lowest slot first. Asking for one batch at a time lets clients pass.
        steps = range(held + BATCH_TOKENS, job.end, BATCH_TOKENS) if background else ()
        started = time.monotonic()
        slot.holds = None
        for end in [*steps, job.end]:
            async with aclosing(self._engine.prefill(slot.id, prompt.tokens[:end])) as progress:
                async for reached in progress:
                    job.reached = reached
                    report.cached_tokens = min(report.cached_tokens, reached)
        report.compute_s += time.monotonic() - started
