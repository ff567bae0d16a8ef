"""The inference routes. They are a plain ASGI application, since a reply is written from deep inside a request."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

import cairn_logs as logs
from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH
from cairn_prompt import Json
from cairn_router.api.auth import Authenticator, key_name
from cairn_router.api.exchange import Exchange
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.dialects import COUNT_PATH, MESSAGES_PATH, RESPONSES_PATH
from cairn_router.protocol.encodings import ENCODINGS, read_encoding
from cairn_router.protocol.end_user import end_user
from cairn_router.protocol.errors import ApiError, over_limit, unavailable
from cairn_router.protocol.validation import ReserveBytes, check_body, decode_reserving
from cairn_router.scheduling.body_budget import BodyBudget, HeldBytes
from cairn_router.scheduling.fallback import find_fallback
from cairn_router.scheduling.shedding import LoadShedder
from cairn_router.scheduling.standby import Standby
from cairn_router.serving.pipeline import Pipeline
from cairn_router.serving.reply_stream import ClientLeft, ReplyStream
from cairn_router.serving.stored_histories import recall_history, store_history_at_end
from cairn_router.serving.stored_responses import recall_responses
from cairn_router.serving.token_count import count_tokens
from cairn_router.telemetry.metrics import count_shed
from cairn_store.catalog import TeamEntry
from cairn_store.connection import Connection

log = logging.getLogger(__name__)

INFERENCE_PATHS = (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, MESSAGES_PATH, COUNT_PATH, *ENCODINGS)

_FINAL_ERROR_S = 1
_COUNTS_AT_ONCE = 4


class Inference:
    def __init__(
        self,
        auth: Authenticator,
        fleet: Fleet,
        budget: BodyBudget,
        shedder: LoadShedder,
        standby: Standby,
        pipeline: Pipeline,
        connection: Connection,
    ) -> None:
        self._auth, self._fleet, self._pipeline, self._connection = auth, fleet, pipeline, connection
        self._budget, self._shedder, self._standby = budget, shedder, standby
        # Counting passes the fair queue, so this keeps one team from filling the engines' tokenizers.
        self._counting: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_COUNTS_AT_ONCE)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Exchange(scope, receive, send)
        client = ReplyStream(http, http.path, http.headers)
        logs.request_id.set(client.request_id)
        try:
            with ExitStack() as until_answered:
                if error := await self._answer(http, client, until_answered):
                    await client.send_error(error)
        except asyncio.CancelledError:  # Only the server does this, when it stops. It would log it as a crash.
            with suppress(TimeoutError):
                async with asyncio.timeout(_FINAL_ERROR_S):
                    await client.send_error(unavailable("The router is stopping."))
        finally:
            logs.request_id.set(None)

    async def _answer(self, http: Exchange, client: ReplyStream, until_answered: ExitStack) -> ApiError | None:
        """Returns the error to send. A client that leaves cancels its work, by way of the worker's connection."""
        try:
            team = self._auth.admit(http.headers, self._fleet)
            if self._shedder.refuses(team.caller):
                count_shed(team.name)
                await http.upload.discard()  # Or its connection would close, and a new one costs more than this.
                raise over_limit("This router is full.", "router", 1)
            answer = self._encode if http.path in ENCODINGS else self._generate
            held = until_answered.enter_context(self._budget.request_of(team, http.head_bytes))
            http.on_unread = held.add
            await self._shedder.run(team.caller, answer(http, client, team, held))
        except (ClientDisconnect, ClientLeft):
            pass
        except ApiError as error:
            return error.detached()
        except Exception:
            log.exception("the request failed")
            cause = f"The router failed. Its log has the cause, under {client.request_id}."
            return ApiError(500, cause, 503)
        return None

    async def _generate(self, http: Exchange, client: ReplyStream, team: TeamEntry, held: HeldBytes) -> None:
        turn, counts = await self._read_turn(http, client, team, held.reserve), http.path == COUNT_PATH
        held.reserve_in_all(turn.memory_bytes + client.dialect.memory_bytes())
        store_history_at_end(self._connection, turn, client)
        async with client.until_client_leaves(stream=turn.stream and not counts):
            await (self._count(turn, client) if counts else self._pipeline.serve(turn, client, held.reserve))

    async def _encode(self, http: Exchange, client: ReplyStream, team: TeamEntry, held: HeldBytes) -> None:
        team, document = await self._document(http, team, held.reserve)
        request = read_encoding(http.path, document)
        del document  # Or it would stay in memory beside the request, until the answer.
        turn = await self._turn(http, http.path, client, team, {"model": request.model})
        turn = replace(turn, cold=True, user=end_user({"user": request.user}))
        async with client.until_client_leaves(stream=False):
            await self._pipeline.encode(turn, request, client, held.reserve)

    async def _count(self, turn: Turn, client: ReplyStream) -> None:
        if not await self._fleet.home_pool(turn.deployment, turn.revision):
            turn = await self._standby.wait(turn, time.monotonic()) or turn
        async with self._counting[turn.team.name, turn.deployment.model]:
            await self._shedder.let_others_run(turn.team.caller)
            tokens = await count_tokens(self._fleet, turn)
        await client.send_json(200, {"input_tokens": tokens})

    async def _read_turn(self, http: Exchange, client: ReplyStream, team: TeamEntry, reserve: ReserveBytes) -> Turn:
        path = COMPLETIONS_PATH if http.path == COMPLETIONS_PATH else CHAT_PATH
        team, document = await self._document(http, team, reserve)
        await recall_responses(self._connection, team.name, client.dialect, document, reserve)
        await recall_history(self._connection, self._fleet, team, client.dialect, document, reserve)
        await self._shedder.let_others_run(team.caller)
        body = check_body(client.dialect.to_chat(document), chat=path == CHAT_PATH)
        return replace(await self._turn(http, path, client, team, body), user=end_user(document))

    async def _document(self, http: Exchange, team: TeamEntry, reserve: ReserveBytes) -> tuple[TeamEntry, Any]:
        raw = await http.upload.read(reserve)
        await self._shedder.let_others_run(team.caller)
        # An upload can take hours, and outlast its key or the team's right to a model.
        return self._auth.admit(http.headers, self._fleet), decode_reserving(raw, reserve)

    async def _turn(self, http: Exchange, path: str, client: ReplyStream, team: TeamEntry, body: Json) -> Turn:
        asked = self._fleet.deployment(body["model"], team)
        turn = Turn.read(client.request_id, path, http.headers, body, team, asked)
        if asked.autoscaled:
            self._fleet.asked_at[asked.model] = time.monotonic()
        if other := await find_fallback(self._fleet, turn):
            turn = Turn.read(client.request_id, path, http.headers, body | {"model": asked.fallback}, team, other)
            turn = replace(turn, fallback_for=asked.model)
            client.dialect.answered_by(turn.model)
        return replace(turn, key_name=key_name(team, http.headers))
