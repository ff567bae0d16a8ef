"""The HTTP routes of a worker that generates. All of them need the deployment's token."""

import uuid
from typing import TypeVar

import msgspec
from aiohttp import web

import cairn_logs as logs
from cairn_engines import wire
from cairn_engines.client import ConnectionFailed, ServerError
from cairn_engines.llamacpp.server import RENDERER_ROUTES, LlamaCpp
from cairn_engines.wire import Plan, Prompt, Report
from cairn_prompt import Json
from cairn_worker.metrics import WorkerMetrics
from cairn_worker.peers import Peers
from cairn_worker.prefill import Prefiller
from cairn_worker.prompts import Prompts
from cairn_worker.service import Service
from cairn_worker.settings import Settings
from cairn_worker.slots import Slot, Slots
from cairn_worker.snapshot import Snapshot, pack
from cairn_worker.snapshot_store import SnapshotStore

T = TypeVar("T")


class Worker(Service):
    def __init__(
        self, settings: Settings, token: str, engine: LlamaCpp, store: SnapshotStore, prompts: Prompts, peers: Peers
    ) -> None:
        super().__init__(token, engine, RENDERER_ROUTES)
        self._settings, self._store, self._prompts = settings, store, prompts
        self._boot = uuid.uuid4().hex[:12]
        self._slots = Slots(engine, store, settings.parallel)
        self._prefiller = Prefiller(engine, store, self._slots, peers)
        self._metrics = WorkerMetrics(store, self._slots, peers)
        self._rendering_ahead: set[str] = set()

    def application(self) -> web.Application:
        app = super().application()
        app.router.add_post(wire.CHAT_PATH, self._infer)
        app.router.add_post(wire.COMPLETIONS_PATH, self._infer)
        app.router.add_post(wire.AHEAD_PATH, self._prefill_ahead)
        app.router.add_post(wire.PREFILL_PATH, self._prefill)
        app.router.add_post(wire.SNAPSHOT_PATH, self._snapshot)
        app.router.add_get(wire.STATUS_PATH, self._status)
        app.router.add_get("/metrics", self._metrics_page)
        return app

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        arrival = self._prefiller.jobs.arrive()
        plan, body = _plan(request), _decode(await request.read(), Json)
        if body.get("model") != self._settings.served_name:
            raise ServerError(404, f"This worker serves {self._settings.served_name}.", "model_not_found")
        self._rendering_ahead.discard(plan.conversation)
        alone = _choices(body) > 1
        if request.path == wire.CHAT_PATH:
            prompt = await self._prompts.for_chat(plan, body)
        else:
            prompt = await self._prompts.for_text(body)
        text_tokens = len(prompt.tokens) + 1 if prompt.tokens else 0
        prompt_tokens = text_tokens if text_tokens and not prompt.media else None
        if plan.cold:
            prompt = Prompt([])
        async with self._prefiller.prefilled(plan, prompt, arrival, alone=alone) as (slot, report):
            report.prompt_tokens, report.text_tokens = prompt_tokens, text_tokens
            try:
                return await self._generate(request, body, plan, prompt, slot, report)
            except ServerError as error:  # The engine sees the sampling settings only now.
                error.after_prefill = bool(prompt.boundaries)
                raise

    async def _generate(
        self, request: web.Request, body: Json, plan: Plan, prompt: Prompt, slot: Slot, report: Report
    ) -> web.StreamResponse:
        slot.holds = None
        async with await self._engine.open(request.path, body | {"id_slot": slot.id}) as reply:
            # Read before the headers go out, so that a failure can still be an error.
            ending = b"" if reply.content_type == "text/event-stream" else await reply.read()
            response = web.StreamResponse(headers={"Content-Type": reply.content_type, **_report_header(report)})
            await response.prepare(request)
            try:
                while block := await reply.read_some():
                    await response.write(block)
            except (ConnectionFailed, ConnectionError):
                # Either side has gone. Cut the connection, so that the reply cannot pass for a whole one.
                if request.transport:
                    request.transport.abort()
                return response
        # The next turn may follow at once, so the body stays open until the snapshot exists. The router waits for that.
        if prompt.tokens:
            await self._slots.save(slot, plan, pack(prompt.tokens))
        await response.write_eof(ending)
        return response

    async def _prefill_ahead(self, request: web.Request) -> web.Response:
        plan, history = _plan(request), _decode(await request.read(), Json)
        self._rendering_ahead.add(plan.conversation)
        try:
            prompt = await self._prompts.for_next_turn(plan.tenant, history)
            overtaken = plan.conversation not in self._rendering_ahead
        finally:
            self._rendering_ahead.discard(plan.conversation)
        if overtaken or not prompt.boundaries:
            return _json(wire.PrefillResult())
        arrival, tokens = self._prefiller.jobs.arrive(), len(prompt.tokens)
        async with self._prefiller.prefilled(plan, prompt, arrival, background=True) as (_, report):
            return _json(wire.PrefillResult(tokens, max(0, tokens - report.cached_tokens)))

    async def _prefill(self, request: web.Request) -> web.StreamResponse:
        arrival = self._prefiller.jobs.arrive()
        prefill = _decode(await request.read(), wire.PrefillRequest)
        logs.request_id.set(prefill.plan.request_id)
        self._check_revision(prefill.revision)
        tenant, packed = prefill.plan.tenant, pack(prefill.prompt.tokens)
        with self._store.needing(tenant, packed):
            async with self._prefiller.prefilled(prefill.plan, prefill.prompt, arrival) as (_, report):
                snapshot = self._store.longest(tenant, packed)
            if snapshot is None:
                raise ServerError(507, "The snapshot could not be saved.")
            return await _send(request, snapshot, _report_header(report))

    async def _snapshot(self, request: web.Request) -> web.StreamResponse:
        query = _decode(await request.read(), wire.SnapshotQuery)
        self._check_revision(query.revision)
        snapshot = self._store.longest(query.tenant, pack(query.tokens))
        if snapshot is None or len(snapshot) <= query.longer_than:
            return web.Response(status=204)
        return await _send(request, snapshot, {})

    async def _status(self, _: web.Request) -> web.Response:
        settings = self._settings
        status = wire.Status(
            settings.served_name, settings.revision, self._boot, settings.parallel, self._store.stored_bytes
        )
        return _json(status)

    async def _metrics_page(self, _: web.Request) -> web.Response:
        return web.Response(body=await self._engine.read("/metrics") + self._metrics.page(), content_type="text/plain")

    def _check_revision(self, revision: str) -> None:
        if revision != self._settings.revision:
            raise ServerError(409, f"This worker runs revision {self._settings.revision}, not {revision}.")


async def _send(request: web.Request, snapshot: Snapshot, headers: dict[str, str]) -> web.StreamResponse:
    header = msgspec.json.encode(wire.SnapshotHeader(snapshot.checksum, len(snapshot), snapshot.anchor)).decode()
    response = web.StreamResponse(headers={wire.SNAPSHOT_HEADER: header, **headers})
    # Opened before anything is awaited: an eviction can then unlink the file without cutting the transfer.
    with snapshot.path.open("rb") as file:
        await response.prepare(request)
        while block := file.read(1 << 20):
            await response.write(block)
    await response.write_eof()
    return response


def _plan(request: web.Request) -> Plan:
    if wire.PLAN_HEADER not in request.headers:
        raise ServerError(400, f"The {wire.PLAN_HEADER} header is missing. Send requests through Cairn's router.")
    plan = _decode(request.headers[wire.PLAN_HEADER], Plan)
    logs.request_id.set(plan.request_id)
    return plan


def _json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")


def _choices(body: Json) -> int:
    counts = [body.get(name) for name in ("n", "n_cmpl")]
    return max((count for count in counts if isinstance(count, int)), default=1)


def _decode(document: bytes | str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(document, type=shape)
    except msgspec.DecodeError as error:
        raise ServerError(400, str(error)) from error


def _report_header(report: Report) -> dict[str, str]:
    return {wire.REPORT_HEADER: msgspec.json.encode(report).decode()}
