"""The inference routes, outside FastAPI: a framework's handler costs several times their CPU."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from cairn_router.auth import Gate
from cairn_router.body import check_body, decode_body
from cairn_router.counting import count_tokens
from cairn_router.dialects import COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH
from cairn_router.dispatch import Dispatcher
from cairn_router.downstream import Downstream
from cairn_router.errors import ApiError, unavailable
from cairn_router.fleet import Fleet
from cairn_router.http.connection import Handler
from cairn_router.http.exchange import Exchange
from cairn_router.recent import Recent
from cairn_router.resent import read_chat
from cairn_router.turn import Turn
from cairn_store.catalog import TeamEntry
from cairn_worker import logs
from cairn_worker.wire import CHAT_PATH, COMPLETIONS_PATH

log = logging.getLogger(__name__)

INFERENCE_PATHS = (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, MESSAGES_PATH, COUNT_PATH)


async def read_turn(
    admit: Callable[[Mapping[str, str], Fleet], TeamEntry], fleet: Fleet, client: Downstream, recent: Recent
) -> Turn:
    headers, asked_path = client.exchange.headers, client.exchange.path
    team = admit(headers, fleet)
    path = COMPLETIONS_PATH if asked_path == COMPLETIONS_PATH else CHAT_PATH
    if asked_path == CHAT_PATH:
        body, wording = read_chat(await client.exchange.read_body(), team.name, recent.wording)
    else:
        document = decode_body(await client.exchange.read_body())
        body, wording = check_body(client.dialect.to_chat(document), chat=path == CHAT_PATH), None
    deployment = fleet.deployment(body["model"], team)
    return Turn.read(client.request_id, path, headers, body, team, deployment, recent.with_opening, wording)


def in_front_of(others: Handler, inference: Handler) -> Handler:
    return lambda one: (inference if one.path in INFERENCE_PATHS and one.method == "POST" else others)(one)


class Inference:
    def __init__(self, gate: Gate, fleet: Fleet, recent: Recent, dispatcher: Dispatcher) -> None:
        self._gate, self._fleet, self._recent, self._dispatcher = gate, fleet, recent, dispatcher

    async def __call__(self, exchange: Exchange) -> None:
        """A client that leaves cancels this, and so its work, by way of the closed connection to the worker."""
        client = Downstream(exchange)
        request_id = client.request_id
        logs.request_id.set(request_id)
        try:
            turn = await read_turn(self._gate.admit, self._fleet, client, self._recent)
            if exchange.path == COUNT_PATH:
                client.send_json(200, {"input_tokens": await count_tokens(self._fleet, turn)})
            else:
                await self._dispatcher.serve(turn, client)
        except ApiError as error:
            client.send_error(error)
        except asyncio.CancelledError:
            client.send_error(unavailable("The router is stopping."))
            raise
        except Exception:
            log.exception("the request failed")
            client.send_error(ApiError(500, f"The router failed. Its log has the cause, under {request_id}.", 503))
        finally:
            logs.request_id.set(None)
