"""What the router and Cairn's workers say to each other.

An inference request keeps its OpenAI body. The router's plan and the worker's report travel in headers.
"""

from typing import Annotated, TypeVar

import msgspec

TOKEN_VARIABLE = "CAIRN_WORKER_TOKEN"
PLAN_HEADER = "x-cairn-plan"
REPORT_HEADER = "x-cairn-report"
SNAPSHOT_HEADER = "x-cairn-snapshot"
AFTER_PREFILL_HEADER = "x-cairn-after-prefill"

LIVE_S = 600
"""How long after a turn a conversation counts as live."""

STATUS_PATH = "/cairn/status"
AHEAD_PATH = "/cairn/ahead"
PREFILL_PATH = "/cairn/prefill"
SNAPSHOT_PATH = "/cairn/snapshot"

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
EMBEDDINGS_PATH = "/v1/embeddings"
RERANK_PATH = "/v1/rerank"

LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
"""A request's limits on its output. The first goes before the second."""

# A worker's values end up in metrics and records that all models share.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
MAX_INDEX = 2**16
"""Of a choice, a tool call or an embedding. Huge integers can share a hash, and make a dict take quadratic time."""
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=10**9)]
MAX_TEXT = 1000
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
# A router makes prompts of a few units, to test a cache.
MAX_MATCH_UNIT = 2**16

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def within_bounds(values: _Struct) -> _Struct:
    """msgspec checks what it decodes, but not what a constructor is given. Raises `msgspec.ValidationError`."""
    return msgspec.convert(msgspec.structs.asdict(values), type(values))


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


class _PromptDetails(msgspec.Struct):
    cached_tokens: Count | None = None


class TokenCounts(msgspec.Struct):
    """The `usage` of an engine's reply."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class Status(msgspec.Struct, frozen=True):
    model: Text
    revision: Text = ""
    boot: Text = ""
    """Changes when the worker restarts, and so has lost its checkpoints."""
    slots: Count | None = None
    stored_bytes: Count | None = None
    match_unit: Annotated[int, msgspec.Meta(ge=1, le=MAX_MATCH_UNIT)] = 1
    """It reuses a prefix in steps of this many tokens."""
    keeps_replies: bool = True
    """It keeps the state after the tokens that it generated."""
    running: Count = 0
    waiting: Count = 0
    """Requests in its own queue, from any router."""
    free_tokens: Count | None = None
    """The room in its cache beside the running requests."""
    cache_tokens: Count | None = None
    """The most that it can keep without computing any again."""
    used_share: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0
    """Of its memory, if it keeps no cache: what its requests take, and as much again at most for those that wait."""
    note: Text = ""
    """A feature that is off, and why."""
    run: Text = ""
    """Changes only when it restarts, if `boot` also changes when its cache is flushed."""
    anonymous: bool = False
    """Another process could be taken for it, though it has a `boot`."""
    written_tokens: Count = 0
    """All that it has put in its cache since it started, whoever asked. 0 if it does not say."""


def is_evicted(tokens: int, written_then: int, written_now: int, cache_tokens: int | None) -> bool:
    """Whether a cache has been written over since these tokens were last used, for it evicts the oldest first.

    `written_then` may have been read just before they were computed, so they are allowed for once more.
    """
    return bool(written_then and cache_tokens and written_now - written_then >= cache_tokens + tokens)


class PrefillOffer(msgspec.Struct, frozen=True):
    """An offer of a prefill worker. Only the decode worker knows the exact count, so it applies the threshold."""

    prefill_url: str
    decode_url: str
    min_tokens: int


class Plan(msgspec.Struct, frozen=True, omit_defaults=True, rename={"tenant": "team"}):
    tenant: str
    """Whose KV cache the request may use: `CacheScope.tenant`."""
    conversation: str
    peers: tuple[str, ...] = ()
    """Workers that may hold a longer checkpoint."""
    handover: PrefillOffer | None = None
    cold: bool = False
    parent: str | None = None
    """The conversation that this one branched from, and whose place it takes."""
    edited: bool = False
    """The client has rewritten its history, and may do so again."""
    one_off: bool = False
    """It is a side request, or no turn is expected to follow, so its state should push out no conversation's."""
    request_id: str | None = None
    decode_url: str | None = None
    """For the prefill half of a pair, the worker that writes the reply."""


class Report(msgspec.Struct, omit_defaults=True):
    cached_tokens: Count
    """The most that the reply may claim: the engine takes all that was computed before its last step as cached."""
    prompt_tokens: Count | None = None
    text_tokens: Count = 0
    """The prompt's without its images, whose tokens the engine alone can count."""
    handed_over: bool = False
    handover_failed: bool = False
    compute_s: _Seconds = 0
    transfer_s: _Seconds = 0
    """The time that snapshots spent travelling between workers."""
    transferred_tokens: Count = 0


class PrefillResult(msgspec.Struct, frozen=True):
    """What a prefill-ahead job left. With no tokens, it was not finished."""

    tokens: Count = 0
    computed: Count = 0
    computed_in_loop: Count = 0
    """Those before them that jobs in the tool loop had computed."""


class Prompt(msgspec.Struct, frozen=True):
    tokens: list[int]
    """As far as a snapshot can serve: an engine has to compute the last token of a request itself."""
    boundaries: list[int] = []
    """Where to take snapshots, in rising order."""
    anchors: list[int] = []
    """The boundaries that later turns come back to, long after newer snapshots were taken."""
    media: list[str] = []
    """The base64 of each image, in order. Among `tokens`, each is one negative placeholder."""


class PrefillRequest(msgspec.Struct, frozen=True):
    """Asks a prefill worker for a snapshot at the prompt's last boundary."""

    revision: str
    plan: Plan
    prompt: Prompt


class SnapshotQuery(msgspec.Struct, frozen=True, rename={"tenant": "team"}):
    """Asks a peer for its longest snapshot that is a prefix of these tokens."""

    revision: str
    tenant: str
    tokens: list[int]
    longer_than: int


class SnapshotHeader(msgspec.Struct, frozen=True):
    """Comes with a snapshot's bytes."""

    checksum: int
    tokens: int
    anchor: bool
