import pytest

from cairn_router.lineage import Kin, names_to_look_up, trace
from cairn_router.turn import Turn
from cairn_store.catalog import Deployment
from cairn_store.conversations import Conversation
from cairn_worker.wire import CHAT_PATH

SYSTEM, QUESTION, REPLY = ({"role": role, "content": role * 100} for role in ("system", "user", "assistant"))
OTHER = {"role": "user", "content": "something else"}


def turn(*messages, headers=None):
    return Turn.read("new", CHAT_PATH, headers or {}, {"messages": list(messages)}, "t", Deployment("m", (), ""))


@pytest.mark.parametrize(
    ("following", "kin", "conversation"),
    [
        (turn(SYSTEM, QUESTION, REPLY, OTHER), Kin.NEXT, "old"),
        (turn(SYSTEM, QUESTION, REPLY, OTHER, headers={"x-session-id": "another"}), Kin.NEXT, "old"),
        (turn(SYSTEM, QUESTION), Kin.BRANCH, "new"),
        (turn(SYSTEM, QUESTION, REPLY | {"content": "edited"}, OTHER), Kin.BRANCH, "new"),
        (turn(OTHER, headers={"session-id": "s"}), Kin.SESSION, "new"),
        (turn(SYSTEM, OTHER), Kin.NEW, "new"),
        (turn(SYSTEM, REPLY, OTHER), Kin.NEW, "new"),
    ],
)
def test_how_a_turn_relates_to_an_earlier_one(following, kin, conversation):
    first = turn(SYSTEM, QUESTION, headers={"x-session-id": "s"})
    tip = first.chain.after(REPLY)
    record = Conversation("old", "w", tip.digest, tokens=500, size=tip.size, asked=first.chain.tip.digest)
    known = {tip.digest, first.chain.tip.digest, first.chain.system.digest, first.session}
    name = next(name for name in names_to_look_up(following) if name in known)

    lineage = trace(following, (name, record))
    assert (lineage.kin, lineage.conversation) == (kin, conversation)
    assert lineage.shared_tokens <= lineage.tokens
    assert (lineage.shared_tokens == 500) == (kin is Kin.NEXT)


def test_the_opening_of_a_conversation_that_has_moved_on_starts_a_new_one():
    twin = turn(SYSTEM, QUESTION)
    lineage = trace(twin, (twin.chain.tip.digest, Conversation("old", "w", "later reply", asked="later request")))
    assert (lineage.kin, lineage.succeeds, lineage.relative.id) == (Kin.NEW, None, "old")
