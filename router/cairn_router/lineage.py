"""How a turn relates to the conversations that the cluster knows. Pure."""

from dataclasses import dataclass
from enum import Enum, auto

from cairn_router.turn import Turn
from cairn_store.conversations import Conversation

_BYTES_PER_TOKEN = 4


class Kin(Enum):
    NEW = auto()
    """It shares no more than its opening with any conversation."""
    NEXT = auto()
    """It extends the newest reply."""
    BRANCH = auto()
    """It goes on from further back: a retry, a regeneration, or an edit."""
    SESSION = auto()
    """Only the client's session id ties it to one: a side request, or a rewritten history."""


@dataclass(frozen=True)
class Lineage:
    kin: Kin
    conversation: str
    """Only the next turn keeps the id. All else gets its own, so that it cannot displace the main line."""
    relative: Conversation | None
    tokens: int
    shared_tokens: int
    """Estimates, like `tokens`."""
    one_off: bool
    """No turn is expected to follow it."""

    @property
    def succeeds(self) -> Conversation | None:
        """The conversation whose place this turn takes."""
        return self.relative if self.kin in (Kin.NEXT, Kin.BRANCH) else None


def names_to_look_up(turn: Turn) -> list[str]:
    """From the one that says the most to the one that says the least."""
    chain = turn.chain
    session = [turn.session] if turn.session else []
    return [*(link.digest for link in reversed(chain.links)), *session, chain.system.digest]


def trace(turn: Turn, found: tuple[str, Conversation] | None) -> Lineage:
    chain = turn.chain
    if found is None:
        return Lineage(Kin.NEW, turn.id, None, chain.tip.size // _BYTES_PER_TOKEN, 0, turn.one_off)
    name, relative = found
    if name == chain.system.digest:
        kin, shared_size = Kin.NEW, chain.system.size
    elif name == turn.session:
        kin, shared_size = Kin.SESSION, min(relative.size, chain.system.size)
    else:
        kin = Kin.NEXT if name == relative.tip else Kin.BRANCH
        if kin is Kin.BRANCH and turn.chat and not turn.earlier_replies and name != relative.asked:
            kin = Kin.NEW  # The same opening as a conversation that has since moved on.
        shared_size = next(link.size for link in reversed(chain.links) if link.digest == name)
    counted = relative.tokens and relative.size and kin in (Kin.NEXT, Kin.BRANCH)
    per_byte = relative.tokens / relative.size if counted else 1 / _BYTES_PER_TOKEN
    # Only the shared part is priced at the counted rate, which includes reasoning that canonical bytes leave out.
    shared_tokens = round(shared_size * per_byte)
    tokens = shared_tokens + (chain.tip.size - shared_size) // _BYTES_PER_TOKEN
    one_off = turn.one_off or (kin is Kin.SESSION and not turn.earlier_replies)
    return Lineage(kin, relative.id if kin is Kin.NEXT else turn.id, relative, tokens, shared_tokens, one_off)
