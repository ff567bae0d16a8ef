"""Keeping a reply that a later request may refer to, and fetching it for that request."""

from contextlib import suppress
from typing import Any

import msgspec

from cairn_prompt.bounded_json import memory_bytes
from cairn_router.conversation.turn import Choice, Turn, salt_digest
from cairn_router.protocol.dialects.dialect import Dialect
from cairn_router.protocol.dialects.responses_request import cache_salt
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.protocol.validation import ReserveBytes
from cairn_store.connection import Connection, StoreUnavailable
from cairn_store.histories import MAX_RESPONSES
from cairn_store.responses import StoredReplies


async def store_response(connection: Connection, turn: Turn, dialect: Dialect, answers: list[Choice]) -> None:
    if answers and dialect.stores_reply and turn.deployment.rules.restore and not turn.cold:
        with suppress(StoreUnavailable):
            await StoredReplies(connection, turn.team.name, turn.scope.salt).save(turn.id, answers[0].message)


async def recall_responses(
    connection: Connection, team: str, dialect: Dialect, document: Any, reserve: ReserveBytes
) -> None:
    """They count as a body, so that small requests cannot fill a router."""
    if not (request_ids := dialect.references(document)):
        return
    if len(request_ids) > MAX_RESPONSES:
        raise ApiError(400, f"`input` refers to more than {MAX_RESPONSES:,} replies. Send the items themselves.")
    replies = StoredReplies(connection, team, salt_digest(cache_salt(document)))
    try:
        async with connection.large_reads[team]:
            found = await replies.find(request_ids)
    except StoreUnavailable as error:
        cause = "Redis is unavailable, so no `item_reference` can be read."
        raise unavailable(f"{cause} Try again, or send the items themselves.") from error
    recalled = {name: msgspec.json.decode(text) for name, text in found.items()}
    reserve(memory_bytes(recalled))
    dialect.recall(recalled)
