"""How a turn relates to the conversations that the cluster knows. Pure."""

from enum import Enum, auto

import msgspec

from cairn_prompt.fingerprint import mark
from cairn_prompt.stable_prefix import common_prefix_length
from cairn_router.turn import Turn
from cairn_store.conversations import Conversation
from cairn_worker.wire import LIVE_S

BYTES_PER_TOKEN = 4
_NAMED_REPLIES = 4
_KEPT_TURNS = 8


class Kin(Enum):
    NEW = auto()
    """It shares no more than its opening with any conversation."""
    NEXT = auto()
    """It extends the newest reply."""
    EDIT = auto()
    """It extends the newest reply, and something before that was rewritten."""
    BRANCH = auto()
    """It goes on from further back: a retry, a regeneration, or another question."""
    ASIDE = auto()
    """It has another system prompt, tools or settings, or only a session id in common: it may be a side request."""


_SUCCESSORS = (Kin.NEXT, Kin.EDIT, Kin.BRANCH)


class Lineage(msgspec.Struct, frozen=True):
    kin: Kin
    conversation: str
    """Only a turn that extends the newest reply keeps the id, so that no other can displace the main line."""
    relative: Conversation | None
    tokens: int
    shared_tokens: int = 0
    """Estimates, like `tokens`."""
    shared_messages: int = 0
    """After the system prompt, those that have been seen before, in this order."""
    one_off: bool = False
    """Its state should push out no conversation's."""
    aside_until: float = 0

    @property
    def succeeds(self) -> Conversation | None:
        """The conversation whose place this turn takes."""
        return self.relative if self.kin in _SUCCESSORS else None


def names_to_look_up(turn: Turn) -> list[str]:
    """From the one that says the most to the one that says the least."""
    chain = turn.chain
    names = [link.digest for link in chain.links]
    for position in reversed(chain.replies[-_NAMED_REPLIES:]):
        names.insert(position, chain.reply_name(position))
    return [*reversed(names), *([turn.session] if turn.session else []), *chain.opening_names(), chain.system.digest]


def names_to_drop(turn: Turn) -> list[str]:
    """Of older turns, one in so many stays. A branch from another is found by that, and its depth by fingerprint."""
    chain = turn.chain
    number = len(chain.replies) - _KEPT_TURNS
    if number < 0 or number % _KEPT_TURNS == 0:
        return []
    position = chain.replies[number]
    return [chain.links[position - 1].digest, chain.links[position].digest, chain.reply_name(position)]


def trace(turn: Turn, found: tuple[str, Conversation] | None) -> Lineage:
    chain = turn.chain
    if found is None:
        return Lineage(Kin.NEW, turn.id, None, chain.tip.size // BYTES_PER_TOKEN, one_off=turn.one_off)
    name, relative = found
    linked = next((end for end in range(len(chain.links), 0, -1) if chain.links[end - 1].digest == name), 0)
    kin = _kin(turn, name, relative, linked)
    shared = linked
    if kin is not Kin.NEXT and relative.seen and relative.head == chain.system.digest:
        shared = max(linked, common_prefix_length(relative.seen.messages, [mark(link.own) for link in chain.links]))

    shared_size = (chain.system, *chain.links)[shared].size if relative.head == chain.system.digest else 0
    counted = relative.tokens and relative.size and kin not in (Kin.NEW, Kin.ASIDE)
    per_byte = relative.tokens / relative.size if counted else 1 / BYTES_PER_TOKEN
    # Only the shared part is priced at the counted rate, which includes reasoning that canonical bytes leave out.
    shared_tokens = round(shared_size * per_byte)
    tokens = shared_tokens + (chain.tip.size - shared_size) // BYTES_PER_TOKEN

    aside_until = _aside_until(turn, kin, relative)
    one_off = turn.one_off or kin is Kin.ASIDE or turn.time < aside_until
    conversation = relative.id if kin in (Kin.NEXT, Kin.EDIT) else turn.id
    return Lineage(kin, conversation, relative, tokens, shared_tokens, shared, one_off, aside_until)


def _kin(turn: Turn, name: str, relative: Conversation, linked: int) -> Kin:
    chain = turn.chain
    if name == relative.tip:
        return Kin.NEXT
    # The opening of a conversation that has since moved on starts another.
    if name == chain.system.digest or (linked and turn.chat and chain.is_opening and name != relative.asked):
        return Kin.NEW
    if relative.head != chain.system.digest:
        return Kin.ASIDE
    newest = relative.seen.messages[-1:] if relative.seen and relative.asked else ()
    if any(mark(link.own) in newest for link in chain.links[linked:] if link.reply):
        return Kin.EDIT
    return Kin.ASIDE if name == turn.session else Kin.BRANCH


def _aside_until(turn: Turn, kin: Kin, relative: Conversation) -> float:
    """A line that opens in an agent's session, with another system prompt, is its sub-agent while that is live."""
    if kin is not Kin.ASIDE:
        return 0 if kin is Kin.NEW else relative.aside_until
    of_an_agent = relative.seen and relative.seen.tools and relative.head != turn.chain.system.digest
    return turn.time + LIVE_S if of_an_agent and turn.chain.is_opening else 0
