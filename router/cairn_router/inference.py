"""The inference routes, as raw ASGI: a framework's handler costs several times their CPU."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from cairn_router.auth import Gate
from cairn_router.body import check_body, decode_body
from cairn_router.counting import count_tokens
from cairn_router.dialects import COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH, dialect_for
from cairn_router.dispatch import Dispatcher
from cairn_router.downstream import ClientLeft, Downstream
from cairn_router.errors import ApiError, unavailable
from cairn_router.fleet import Fleet
from cairn_router.recent import Recent
from cairn_router.turn import Turn
from cairn_store.catalog import TeamEntry
from cairn_worker import logs
from cairn_worker.wire import CHAT_PATH, COMPLETIONS_PATH

log = logging.getLogger(__name__)

INFERENCE_PATHS = (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, MESSAGES_PATH, COUNT_PATH)


async def read_turn(
    admit: Callable[[Mapping[str, str], Fleet], TeamEntry],
    fleet: Fleet,
    scope: Scope,
    client: Downstream,
    with_opening: Callable[[int], Turn | None] = lambda _: None,
) -> Turn:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    client.dialect = dialect_for(scope["path"], headers, client.request_id)
    team = admit(headers, fleet)
    document = decode_body(await client.read_body(int(headers.get("content-length", 0))))
    path = COMPLETIONS_PATH if scope["path"] == COMPLETIONS_PATH else CHAT_PATH
    body = check_body(client.dialect.to_chat(document), chat=path == CHAT_PATH)
    return Turn.read(client.request_id, path, headers, body, team, fleet.deployment(body["model"], team), with_opening)


def in_front_of(app: ASGIApp, inference: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        is_inference = scope["path"] in INFERENCE_PATHS and scope["method"] == "POST"
        await (inference if is_inference else app)(scope, receive, send)

    return route


class Inference:
    def __init__(self, gate: Gate, fleet: Fleet, recent: Recent, dispatcher: Dispatcher) -> None:
        self._gate, self._fleet, self._recent, self._dispatcher = gate, fleet, recent, dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Downstream(receive, send)
        request_id = client.request_id
        logs.request_id.set(request_id)
        try:
            turn = await read_turn(self._gate.admit, self._fleet, scope, client, self._recent.with_opening)
            if scope["path"] == COUNT_PATH:
                await client.send_json(200, {"input_tokens": await count_tokens(self._fleet, turn)})
            else:
                await self._serve_while_wanted(turn, client)
        except ClientLeft:
            pass
        except ApiError as error:
            await client.send_error(error)
        except asyncio.CancelledError:
            await client.send_error(unavailable("The router is stopping."))
        except Exception:
            log.exception("the request failed")
            await client.send_error(
                ApiError(500, f"The router failed. Its log has the cause, under {request_id}.", 503)
            )

    async def _serve_while_wanted(self, turn: Turn, client: Downstream) -> None:
        """A client that leaves cancels its work, by way of the closed connection to the worker."""

        async def watch() -> None:
            await client.gone()
            wanted.reschedule(0)

        watching = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(None) as wanted:
                await self._dispatcher.serve(turn, client)
        except TimeoutError:
            if not wanted.expired():
                raise
        finally:
            watching.cancel()
