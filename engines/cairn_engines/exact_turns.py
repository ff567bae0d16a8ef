"""For an engine that takes token ids: what one turn leaves in Redis for the next, and the job between the two."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from cairn_engines.adapter import EngineRequest
from cairn_engines.tokens import Tokens
from cairn_prompt.prefixes import Prefix
from cairn_prompt.splices import Sampled, Spell, Splice, spliced, splices_for
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.token_records import AfterLoop, CachedPrefix, Job, Known, TokenRecord, TokenRecords

# Short, and renewed, so that no turn waits long for the job of a router that died.
_JOB_LEASE_S = 6
_POLL_S = 0.02


async def as_sampled(rendered: Tokens, record: TokenRecord, spell: Spell, limit: int) -> tuple[Tokens, list[Splice]]:
    """The prompt with its earlier replies in the tokens that were sampled, unless it would then reach the limit."""
    splices = await splices_for(rendered.ids, record.splices, record.sampled, spell)
    tokens = Tokens.of(spliced(rendered.ids, splices)) if splices else rendered
    return (tokens, splices) if len(tokens) < limit else (rendered, [])


class ExactTurns:
    """Without Redis it knows nothing, which only costs time."""

    def __init__(self, connection: Connection) -> None:
        self._records = TokenRecords(connection)

    async def read(self, conversation: str | None) -> Known:
        with suppress(StoreUnavailable):
            if conversation:
                return await self._records.read(conversation)
        return Known()

    async def save(self, request: EngineRequest, record: TokenRecord | Job | AfterLoop, ttl_s: int = 0) -> None:
        with suppress(StoreUnavailable):
            await self._records.save(request.plan.conversation, record, ttl_s or request.ttl_s)

    async def record(
        self, request: EngineRequest, record: TokenRecord, rendered: Tokens, reply: list[int] | None
    ) -> None:
        """After a turn. Where no text may be kept, the splices go too, since they are tokens of earlier replies."""
        if request.plan.cold:
            return
        if not request.may_keep_text:
            record = TokenRecord(record.marks)
        elif reply is not None:
            record = replace(record, sampled=Sampled.of(rendered.ids, reply))
        await self.save(request, record)

    @asynccontextmanager
    async def running(
        self, request: EngineRequest, prefix: Prefix, marks: Callable[[], list[CachedPrefix]] = list
    ) -> AsyncIterator[None]:
        """Around a prefill-ahead job, which the next turn can then wait for. `marks` gives what it has left."""

        async def renew() -> None:
            while True:
                await asyncio.sleep(_JOB_LEASE_S / 3)
                await self.save(request, Job(prefix), _JOB_LEASE_S)

        await self.save(request, Job(prefix), _JOB_LEASE_S)
        renewing = asyncio.create_task(renew())
        try:
            yield
        finally:
            renewing.cancel()
            await self.save(request, Job(marks=marks()))

    async def join(self, conversation: str | None, job: Job) -> Job:
        """The job may be another router's."""
        prefix = job.running
        while job.running == prefix:
            await asyncio.sleep(_POLL_S)
            job = (await self.read(conversation)).job
        return job
