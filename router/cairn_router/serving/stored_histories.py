"""Keeping a response with its input, and fetching the history for a request that has `previous_response_id`."""

import re
from contextlib import suppress
from itertools import chain
from typing import Any

from cairn_router.conversation.turn import Turn, salt_digest
from cairn_router.fleet.fleet import Fleet
from cairn_router.protocol.dialects.dialect import Dialect
from cairn_router.protocol.dialects.responses import Responses
from cairn_router.protocol.dialects.responses_request import STATELESS, cache_salt, continued
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.protocol.validation import ReserveBytes, decode_reserving
from cairn_router.serving.reply_stream import ReplyStream
from cairn_store.catalog import TeamEntry
from cairn_store.connection import MAX_RECORD_BYTES, Connection, StoreUnavailable
from cairn_store.histories import Histories, HistoryTooLong

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{1,64}")


async def recall_history(
    connection: Connection,
    fleet: Fleet,
    team: TeamEntry,
    dialect: Dialect,
    document: Any,
    reserve: ReserveBytes,
) -> None:
    """It counts as a body, so that small requests cannot fill a router. The dialect refuses one that is lost."""
    if not isinstance(dialect, Responses) or not (request := continued(document)):
        return
    if not fleet.deployment(request.model, team).rules.restore:
        cause = f"{request.model} has `reasoning.restore: false`, so it stores nothing for `previous_response_id`."
        raise ApiError(400, f"{cause} {STATELESS}", "previous_response_not_found")
    histories = Histories(connection, team.name, salt_digest(cache_salt(document)))
    previous = request.previous_response_id
    try:
        async with connection.large_reads[team.name]:
            records = await histories.find(previous) if _RESPONSE_ID.fullmatch(previous) else []
    except HistoryTooLong as limit:
        cause = f"The history behind `previous_response_id` is over the limit of {limit}."
        raise ApiError(400, f"{cause} {STATELESS}") from limit
    except StoreUnavailable as error:
        raise unavailable("Redis is unavailable, so `previous_response_id` cannot be read. Try again.") from error
    text = f"[{','.join(records)}]".encode()
    reserve(len(text))
    dialect.earlier_items = list(chain.from_iterable(decode_reserving(text, reserve)))


def store_history_at_end(connection: Connection, turn: Turn, client: ReplyStream) -> None:
    """Only at the end are the items known as the client gets them, with the ids that their calls were given."""
    dialect = client.dialect
    if not isinstance(dialect, Responses) or not dialect.stores_reply or not turn.deployment.rules.restore or turn.cold:
        return

    async def store() -> None:
        with suppress(StoreUnavailable):
            await Histories(connection, turn.team.name, turn.scope.salt).save(*dialect.history_record())

    if len(dialect.own_input) < MAX_RECORD_BYTES:
        dialect.stores_history, client.before_end = True, store
