"""How a turn relates to the conversations that the cluster knows. Pure."""

from collections.abc import Sequence
from enum import Enum, auto

import msgspec

from cairn_engines.wire import LIVE_S
from cairn_prompt.chain import Link
from cairn_prompt.fingerprint import short_digest
from cairn_prompt.stable_prefix import common_prefix_length
from cairn_router.conversation.turn import Turn
from cairn_store.conversations import Conversation

BYTES_PER_TOKEN = 4
_NAMED_REPLIES = 4
_KEPT_TURNS = 8
_FIRST_STARTS = 2


class Relation(Enum):
    NEW = auto()
    """It shares no more than its opening with any conversation."""
    NEXT = auto()
    """It extends the newest reply."""
    EDIT = auto()
    """It extends the newest reply, and something before that was rewritten."""
    BRANCH = auto()
    """It goes on from further back: a retry, a regeneration, or another question."""
    SIDE_REQUEST = auto()
    """It has another system prompt, tools or settings, or only a session id in common: it may be a side request."""


_SUCCESSORS = (Relation.NEXT, Relation.EDIT, Relation.BRANCH)


class Match(msgspec.Struct, frozen=True):
    relation: Relation
    conversation: str
    """Only a turn that extends the newest reply keeps the id, so that a branch cannot displace its conversation."""
    previous: Conversation | None
    tokens: int
    shared_tokens: int = 0
    """The tokens that it has in common with `previous`. This and `tokens` are estimates."""
    shared_messages: int = 0
    """How many messages after the system prompt are the same as in `previous`."""
    one_off: bool = False
    """Its state should push out no conversation's."""
    aside_until: float = 0
    opening: int = 0
    """How many messages after the system prompt its conversation began with."""
    by_person: bool = False
    attended: bool = False
    """A person sent this turn, or the one that began its tool loop."""

    @property
    def succeeds(self) -> Conversation | None:
        """The conversation whose place this turn takes."""
        return self.previous if self.relation in _SUCCESSORS else None

    @property
    def builds_on(self) -> Conversation | None:
        """The conversation with which it shares more than a system prompt."""
        return self.previous if self.succeeds or self.shared_messages else None

    @property
    def opens(self) -> bool:
        """It begins a conversation. So does a branch from within another's first request, as after a few examples."""
        is_within_opening = self.relation is Relation.BRANCH and self.shared_messages < self.opening
        return self.relation is Relation.NEW or is_within_opening

    @property
    def goes_on_from(self) -> Conversation | None:
        return None if self.opens else self.succeeds


def names_to_look_up(turn: Turn) -> list[str]:
    """The digests by which its conversation may be found, the most specific first."""
    chain = turn.chain
    names = [link.digest for link in chain.links]
    for position in reversed(chain.replies[-_NAMED_REPLIES:]):
        names.insert(position, chain.reply_name(position))
    return [*reversed(names), *([turn.session] if turn.session else []), *chain.opening_names(), chain.system.digest]


def names_to_drop(turn: Turn) -> list[str]:
    """Only every eighth of the older turns keeps its digests. A branch from another is found through those."""
    chain = turn.chain
    number = len(chain.replies) - _KEPT_TURNS
    if number < 0 or number % _KEPT_TURNS == 0:
        return []
    position = chain.replies[number]
    return [chain.links[position - 1].digest, chain.links[position].digest, chain.reply_name(position)]


def common_starts(opening: Sequence[Link]) -> list[Link]:
    """A few of an opening's messages, such as a document or examples, which other conversations may start with too."""
    inner = opening[:-1]
    return [*inner[:_FIRST_STARTS], *inner[_FIRST_STARTS:][-1:]]


def match_turn(turn: Turn, found: tuple[str, Conversation] | None) -> Match:
    chain = turn.chain
    if found is None:
        tokens = chain.tip.size // BYTES_PER_TOKEN
        return Match(Relation.NEW, turn.id, None, tokens, one_off=turn.one_off, opening=len(chain.links))
    name, previous = found
    linked = next((end for end in range(len(chain.links), 0, -1) if chain.links[end - 1].digest == name), 0)
    relation = _relation(turn, name, previous, linked)
    shared = linked
    if relation is not Relation.NEXT and previous.seen and previous.head == chain.system.digest:
        shared = max(
            linked, common_prefix_length(previous.seen.messages, [short_digest(link.own) for link in chain.links])
        )

    shared_size = (chain.system, *chain.links)[shared].size if previous.head == chain.system.digest else 0
    counted = previous.tokens and previous.size and relation not in (Relation.NEW, Relation.SIDE_REQUEST)
    per_byte = previous.tokens / previous.size if counted else 1 / BYTES_PER_TOKEN
    # Only the shared part is priced at the counted rate, which includes reasoning that canonical bytes leave out.
    shared_tokens = round(shared_size * per_byte)
    tokens = shared_tokens + (chain.tip.size - shared_size) // BYTES_PER_TOKEN

    aside_until = _aside_until(turn, relation, previous)
    one_off = turn.one_off or relation is Relation.SIDE_REQUEST or turn.time < aside_until
    conversation = previous.id if relation in (Relation.NEXT, Relation.EDIT) else turn.id
    is_first_request = relation is Relation.NEW or (relation is Relation.SIDE_REQUEST and chain.is_opening)
    opening = len(chain.links) if is_first_request else min(previous.opening, shared + 1)
    return Match(relation, conversation, previous, tokens, shared_tokens, shared, one_off, aside_until, opening)


def _relation(turn: Turn, name: str, previous: Conversation, linked: int) -> Relation:
    chain = turn.chain
    if name == previous.tip:
        return Relation.NEXT
    # The opening of a conversation that has since moved on starts another.
    if name == chain.system.digest or (linked and turn.chat and chain.is_opening and name != previous.asked):
        return Relation.NEW
    if previous.head != chain.system.digest:
        return Relation.SIDE_REQUEST
    newest = previous.seen.messages[-1:] if previous.seen and previous.asked else ()
    if any(short_digest(link.own) in newest for link in chain.links[linked:] if link.reply):
        return Relation.EDIT
    return Relation.SIDE_REQUEST if name == turn.session else Relation.BRANCH


def _aside_until(turn: Turn, relation: Relation, previous: Conversation) -> float:
    """A conversation that opens in an agent's session with another system prompt is a sub-agent, for a while."""
    if relation is not Relation.SIDE_REQUEST:
        return 0 if relation is Relation.NEW else previous.aside_until
    of_an_agent = previous.seen and previous.seen.tools and previous.head != turn.chain.system.digest
    return turn.time + LIVE_S if of_an_agent and turn.chain.is_opening else 0
