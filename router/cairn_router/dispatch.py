"""Serving one turn: try a worker, and another if it fails before the first byte."""

import logging
from contextlib import ExitStack
from dataclasses import replace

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
        cause = f"No decode worker of {turn.deployment.model} is ready."
        while not client.started and len(failed) < _MOST_ATTEMPTS:
            route = await self._planner.route(turn, lineage, failed)
            if route is None:
                break
            try:
                return await self._attempt(turn, lineage, route, client)
            except FAILURES as error:
                if isinstance(error, ServerError) and error.status in _CLIENT_FAULTS:
                    raise ApiError(error.status, error.message, error.code) from error
                if isinstance(error, aiohttp.ClientConnectorError):
                    route.worker.mark_down(error)
                cause = f"The worker {route.worker.name} failed: {str(error) or 'it timed out'}"
                log.warning("request %s: %s", turn.id, cause)
                failed.append(route.worker)
        raise unavailable(cause)

    async def _attempt(self, turn: Turn, lineage: Lineage, route: Route, client: Downstream) -> None:
        worker, load = route.worker, route.worker.load
        client.headers["x-cairn-worker"] = worker.name
        client.headers.pop("x-cairn-prefill-worker", None)
        with load.carrying(route.expected_tokens) as ticket, ExitStack() as prefilling:
            if route.prefill and route.expected_tokens >= turn.deployment.min_tokens:
                prefilling.enter_context(route.prefill.load.carrying(route.expected_tokens))
            async with worker.engine.decode(route.order) as answer:
                prefilling.close()
                report = answer.report
                if report:
                    load.observe_transfers(report)
                if route.prefill and report and report.handed_over:
                    client.headers["x-cairn-prefill-worker"] = route.prefill.name
                else:
                    route = replace(route, prefill=None)
                relay = Relay(turn, client, report.cached_tokens if report else route.ahead_tokens)
                await relay.receive(answer.response, lambda: load.first_token(ticket))
            reply = relay.reply
            load.observe_reply(ticket, 0 if route.prefill else reply.computed_tokens)

        message = reply.message
        conversation = await self._planner.record(turn, lineage, route, message, reply.total_tokens)
        if conversation and message:
            self._ahead.schedule(turn, message, conversation, worker)
        await relay.finish()
