"""What the router needs of an engine, to send requests to one of its servers."""

from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import msgspec

from cairn_engines.client import Response
from cairn_engines.wire import Plan, PrefillResult, Report, Status
from cairn_prompt import Json
from cairn_prompt.reasoning import FIELDS
from cairn_prompt.unfinished import Unfinished
from cairn_store.catalog import Lora

OnProgress = Callable[[int], Awaitable[bool]]
"""Records how many tokens a prefill-ahead job holds so far. If it returns False, the job should stop."""


OnCount = Callable[[int], Awaitable[None]]


async def _ignore(_: int) -> None:
    pass


class Begun(msgspec.Struct, frozen=True):
    """A chat's reply, as far as it had come on a worker that has failed."""

    reply: Unfinished
    sampled: list[int] | None = None
    """Its tokens, if that engine gave them. They may go further than `reply`."""
    reasoning_field: str = FIELDS[0]
    """The one that the chat template reads."""


class CannotContinue(Exception):
    """No worker could go on with this reply. The text says why, to the client."""


class EngineRequest(msgspec.Struct, frozen=True):
    """A request in the chat or completions form, with the router's plan for it."""

    path: str
    body: Json
    plan: Plan
    resumes: bool = False
    """This worker has served the history before."""
    ttl_s: int = 3600
    may_keep_text: bool = False
    """Redis may hold the reply, or its tokens."""
    held_tokens: int = 0
    """How much of a prefill-ahead job the worker should already hold."""
    after_loop: bool = False
    """The prefill-ahead job is for the user's turn after this tool loop. Only for an engine with `cache_tokens`."""
    thinking_budget: int | None = None
    """The most tokens of reasoning, for a server that can limit them."""
    lora: Lora | None = None
    """Only for a worker that `takes_adapters`."""
    begun: Begun | None = None
    """The engine is to go on from here, and stream the reply from its start. Only for one with a `renderer`."""
    on_count: OnCount = _ignore
    """Takes the prompt's tokens before they are computed. An engine with `cache_tokens` must call it."""
    reserve: Callable[[int], None] = lambda size: None
    """Takes the bytes of any further copies of the request, before they are made. It raises if they are too many."""
    on_decode_failure: Callable[[], None] = lambda: None
    """The prefill half of a pair calls it before it raises an error that is the other half's."""


class EngineReply(msgspec.Struct, frozen=True):
    response: Response
    """An OpenAI reply. It may be a stream though the request was not for one."""
    report: Report | None = None
    events: AsyncIterable[bytes] | None = None
    """The stream's payloads, if the adapter has begun to read it."""
    amend: Callable[[Json], None] | None = None
    """Takes out of each chunk what is not for the client."""
    prompt_tokens: int | None = None
    """The exact count, if the adapter knows it before the reply."""
    sampled: Callable[[], list[int]] | None = None
    """The tokens of the chunks so far, but for the one that ends the reply."""


def streamed(body: Json) -> Json:
    """The request as a stream that ends with its token counts."""
    return body | {"stream": True, "stream_options": (body.get("stream_options") or {}) | {"include_usage": True}}


class Renderer(Protocol):
    async def apply_template(self, chat: Json) -> str:
        """A request that the template refuses is a `ServerError` of status 400."""

    async def template_text(self) -> str: ...

    async def count_tokens(self, text: str) -> int: ...


class Adapter(Protocol):
    @property
    def renderer(self) -> Renderer | None:
        """Without one, there is no template probe, exact token count or prefill ahead."""

    @property
    def shares_state(self) -> bool:
        """It can take KV cache from a peer or a prefill worker."""

    async def status(self) -> Status:
        """The health probe, called each second. If it raises, the worker gets no requests."""

    def decode(self, request: EngineRequest) -> AbstractAsyncContextManager[EngineReply]:
        """Sends the request. Leaving the context early cancels the work."""

    async def prefill_ahead(self, request: EngineRequest, on_progress: OnProgress) -> PrefillResult:
        """Compute the stable prefix of the request's history."""
