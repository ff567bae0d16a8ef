"""Serving one turn: try a worker, and another if it fails before the first byte."""

import logging
from contextlib import ExitStack

import aiohttp

from cairn_router.ahead import PrefillAhead
from cairn_router.downstream import Downstream
from cairn_router.errors import ApiError, unavailable
from cairn_router.fleet import Worker
from cairn_router.lineage import Lineage
from cairn_router.planner import Planner, Route
from cairn_router.relay import Relay
from cairn_router.turn import Turn
from cairn_worker.client import FAILURES, ServerError

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 3
_CLIENT_FAULTS = (400, 413, 422)


class Dispatcher:
    def __init__(self, planner: Planner, ahead: PrefillAhead) -> None:
        self._planner, self._ahead = planner, ahead

    async def serve(self, turn: Turn, client: Downstream) -> None:
        lineage = await self._planner.recognise(turn)
        if lineage.succeeds:
            self._ahead.withdraw(lineage.succeeds.id)
        failed: list[Worker] = []
        cached_limits: list[int] = []
        cause = f"No decode worker of {turn.deployment.model} is ready."
        while not client.started and len(failed) < _MOST_ATTEMPTS:
            route = await self._planner.route(turn, lineage, failed)
            if route is None:
                break
            if route.ahead_tokens is not None:
                cached_limits.append(route.ahead_tokens)
            try:
                return await self._attempt(turn, lineage, route, client, cached_limits)
            except FAILURES as error:
                if isinstance(error, ServerError) and error.status in _CLIENT_FAULTS:
                    raise ApiError(error.status, error.message, error.code) from error
                if isinstance(error, aiohttp.ClientConnectorError):
                    route.worker.mark_down(error)
                elif route.prefill:
                    # The prefill worker may hold the new tokens now, but the client has waited for them.
                    cached_limits.append(lineage.shared_tokens)
                log.warning("request %s failed on %s: %r", turn.id, route.worker.name, error)
                detail = error.message if isinstance(error, ServerError) else "Its connection was lost."
                cause = f"The worker {route.worker.name} failed. {detail}"
                failed.append(route.worker)
        raise unavailable(cause)

    async def _attempt(
        self, turn: Turn, lineage: Lineage, route: Route, client: Downstream, cached_limits: list[int]
    ) -> None:
        worker, load = route.worker, route.worker.load
        client.headers["x-cairn-worker"] = worker.name
        client.headers.pop("x-cairn-prefill-worker", None)
        with load.carrying(route.expected_tokens, watched=turn.stream) as ticket, ExitStack() as prefilling:
            if route.prefill and route.expected_tokens >= turn.deployment.min_tokens:
                prefilling.enter_context(route.prefill.load.carrying(route.expected_tokens))
            async with worker.engine.decode(route.order) as answer:
                prefilling.close()
                prefill = route.prefill if answer.report and answer.report.handed_over else None
                if prefill:
                    client.headers["x-cairn-prefill-worker"] = prefill.name
                if answer.report:
                    load.observe_transfers(answer.report)
                    cached_limits.append(answer.report.cached_tokens)
                relay = Relay(turn, client, min(cached_limits, default=None))
                await relay.receive(answer.response, lambda: load.first_token(ticket))
            load.observe_reply(ticket, 0 if prefill else relay.reply.computed_tokens)

        conversation = await self._planner.record(turn, lineage, worker, prefill, relay.reply)
        if conversation and (message := relay.reply.message):
            self._ahead.schedule(turn, message, conversation, worker)
        await relay.finish()
