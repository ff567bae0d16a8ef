"""What the router needs of a dialect."""

from collections.abc import Mapping
from typing import Any

import msgspec

from cairn_engines import sse
from cairn_prompt import Json
from cairn_router.protocol.errors import ApiError


class Dialect:
    """Each request has an instance. This base class is the engines' own chat API, so their bytes pass through."""

    headers: Mapping[str, str] = {}
    stores_reply = False
    """A later request may refer to the reply by this request's id."""
    thinking_budget: int | None = None
    """The chat form has no field for it that every engine takes."""
    lost_replies = 0
    """How many of the replies that the request refers to are no longer stored."""

    def references(self, document: Any) -> list[str]:
        """The ids of the requests whose replies it refers to."""
        return []

    def recall(self, replies: Mapping[str, Json]) -> None:
        """Takes the referenced replies that are still stored, as chat messages, before `to_chat`."""

    def to_chat(self, document: Any) -> Any:
        """The result is still to be checked, as any chat request is."""
        return document

    def memory_bytes(self) -> int:
        """What it keeps of the request, beside the chat form."""
        return 0

    def answered_by(self, model: str) -> None:
        """For a dialect whose reply repeats the request's model, when another one answers."""

    def expect_prompt(self, prompt_tokens: int, cached_tokens: int) -> None:
        """For a dialect that states the prompt's size before the engine does. The last call counts."""

    def whole(self, reply: Json) -> Json:
        return reply

    def events(self, payloads: list[bytes]) -> bytes:
        return sse.events(payloads)

    def last_events(self, payloads: list[bytes]) -> bytes:
        return self.events([*payloads, sse.DONE])

    def keep_alive(self) -> bytes:
        return b": waiting\n\n"

    def error_body(self, error: ApiError) -> Json:
        return error.body

    def error_events(self, error: ApiError) -> bytes:
        """No [DONE] follows: a stream that was cut must not look like a finished one."""
        return sse.event(msgspec.json.encode(error.event))

    def wants_as_event(self, error: ApiError) -> bool:
        """Whether the error goes out as a stream's event, even while it could still be the HTTP status."""
        return False
