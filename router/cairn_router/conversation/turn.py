"""A turn: one admitted request, and what the router has read from it."""

import time
from collections.abc import Mapping
from typing import Self

import msgspec
from msgspec.structs import replace

from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH, EMBEDDINGS_PATH, RERANK_PATH
from cairn_prompt import Json
from cairn_prompt.arguments import with_readable_calls
from cairn_prompt.bounded_json import memory_bytes, text_of
from cairn_prompt.canonical import digest
from cairn_prompt.chain import Chain, chat_chain, text_chain
from cairn_prompt.restoration import StoredReply
from cairn_prompt.scope import CacheScope
from cairn_prompt.system_messages import without_billing_line
from cairn_router.protocol.errors import ApiError, unavailable
from cairn_router.protocol.validation import count_sequences
from cairn_store.catalog import Deployment, Lora, TeamEntry

_SESSION_HEADERS = ("x-session-affinity", "x-session-id", "x-claude-code-session-id", "session-id", "thread-id")
_REQUEST_ID_HEADERS = ("x-client-request-id", "x-request-id")
_MAX_ID_CHARACTERS = 128
_LINK_BYTES = 300
_PATHS = {"generate": (CHAT_PATH, COMPLETIONS_PATH), "embed": (EMBEDDINGS_PATH,), "rerank": (RERANK_PATH,)}


class Choice(msgspec.Struct, frozen=True):
    message: Json
    stored: StoredReply
    chain: Chain
    """The turn's chain, with this message at its end."""


class Turn(msgspec.Struct, frozen=True):
    id: str
    path: str
    body: Json
    team: TeamEntry
    scope: CacheScope
    deployment: Deployment
    chain: Chain
    session: str | None
    """The digest of the client's own name for the conversation."""
    cold: bool
    """From the header x-cairn-cold: it may use no cache."""
    revision: str | None
    """From the header x-cairn-revision, or else the side of a canary that it should go to."""
    traceparent: str = ""
    client_request_id: str | None = None
    time: float = msgspec.field(default_factory=time.time)
    key_name: str = ""
    user: str = ""
    pinned: bool = False
    """No other revision may serve it."""
    lora: Lora | None = None
    fallback_for: str | None = None
    memory_bytes: int = 0
    """Of `body`, `chain`, and what an owner can put in `deployment`, which may outlive its catalog."""

    @classmethod
    def read(
        cls, request_id: str, path: str, headers: Mapping[str, str], body: Json, team: TeamEntry, deployment: Deployment
    ) -> Self:
        _check_task(deployment, path)
        model, lora = deployment.model, _adapter(deployment, body.get("model", ""))
        body = body | {"model": model}
        scope = CacheScope(team.name, lora.name if lora else model, salt_digest(body.pop("cache_salt", None)))
        if path == CHAT_PATH:
            body["messages"] = without_billing_line(body["messages"])
            chain = chat_chain(scope, body)
        else:
            chain = text_chain(scope, body.get("prompt"))
        session_id = next(filter(None, map(headers.get, _SESSION_HEADERS)), body.get("prompt_cache_key"))
        session = chain.session(text_of(session_id)) if session_id else None
        cold = headers.get("x-cairn-cold", "").lower() in ("1", "true")
        revision = headers.get("x-cairn-revision") or None
        revisions = sorted({worker.revision for worker in deployment.workers}) if revision else ()
        if revision and revision not in revisions:
            known = ", ".join(filter(None, revisions)) or "none"
            cause = f"x-cairn-revision is {revision[:200]!r}, but the revisions of {model} are: {known}."
            raise ApiError(404, cause, "revision_not_found")
        own_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), "")[:_MAX_ID_CHARACTERS]
        tracing = headers.get("traceparent", "")[:_MAX_ID_CHARACTERS], own_id or None
        turn = cls(request_id, path, body, team, scope, deployment, chain, session, cold, revision, *tracing)
        return replace(
            turn, pinned=revision is not None, lora=lora, memory_bytes=_memory_bytes(body, chain, deployment)
        )

    def with_fields(self, **fields: object) -> Self:
        """The same chat turn, with these in its body."""
        body = self.body | fields
        chain = chat_chain(self.scope, body)
        return replace(self, body=body, chain=chain, memory_bytes=_memory_bytes(body, chain, self.deployment))

    def answers(self, messages: list[Json]) -> list[Choice]:
        readable = map(with_readable_calls, messages)
        return [Choice(message, StoredReply.of(message), self.chain.after(message)) for message in readable]

    @property
    def model(self) -> str:
        """The served name of the model, or of its adapter."""
        return self.scope.model

    @property
    def chat(self) -> bool:
        return self.path == CHAT_PATH

    @property
    def stream(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return bool((self.body.get("stream_options") or {}).get("include_usage"))

    @property
    def last_role(self) -> str | None:
        return self.body["messages"][-1]["role"] if self.chat else None

    @property
    def choices(self) -> int:
        return count_sequences(self.body)

    @property
    def is_plain(self) -> bool:
        """It has none of the signs of an agent."""
        return not (self.body.get("tools") or self.session)

    @property
    def one_off(self) -> bool:
        """Nothing in it suggests that another turn will follow."""
        return self.is_plain and not self.chain.replies


def _check_task(deployment: Deployment, path: str) -> None:
    if path not in (paths := _PATHS[deployment.task]):
        cause = f"The task of {deployment.model} is `{deployment.task}`."
        raise ApiError(400, f"{cause} Send its requests to {paths[0]}, or name another model.", "wrong_task")


def _adapter(deployment: Deployment, name: str) -> Lora | None:
    if (lora := deployment.adapter(name)) and not lora.path:
        raise unavailable(f"The adapter {name} has not been downloaded. Its ModelDeployment's status says why.")
    return lora


def salt_digest(cache_salt: str | None) -> str:
    return digest(cache_salt.encode()) if cache_salt else ""


def _memory_bytes(body: Json, chain: Chain, deployment: Deployment) -> int:
    held = [body, deployment.rules.template_kwargs, deployment.aliases, deployment.adapters]
    return memory_bytes(held) + _LINK_BYTES * (len(chain.links) + len(chain.stems))
