import pytest
from msgspec.structs import replace

from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.history import History
from cairn_prompt.policy import Policy, Rules
from cairn_prompt.restoration import Said
from cairn_router.lineage import Kin, names_to_look_up, trace
from cairn_router.turn import Turn
from cairn_store.catalog import Deployment, TeamEntry
from cairn_store.conversations import Conversation
from cairn_worker.wire import CHAT_PATH, LIVE_S

SYSTEM, QUESTION, REPLY = ({"role": role, "content": role * 100} for role in ("system", "user", "assistant"))
OTHER = {"role": "user", "content": "something else"}
TITLER = {"role": "system", "content": "Write a title."}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "function": {"name": "read"}}]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "text"}
SESSION = {"x-session-id": "s"}


def turn(*messages, headers=None):
    body = {"messages": list(messages), "tools": [{"type": "function"}]}
    return Turn.read("new", CHAT_PATH, headers or {}, body, TeamEntry("t"), Deployment("m", (), ""))


def after(first, reply, following, **fields):
    chain = first.chain.after(reply)
    seen = Fingerprint.of(History(Policy(Rules(), None), first.body), first.chain, {})
    seen = seen.after(Said.of(reply), chain)
    asked, head = first.chain.tip.digest, chain.system.digest
    record = Conversation("old", "w", chain.tip.digest, tokens=500, size=chain.tip.size, asked=asked, head=head)
    known = {chain.tip.digest, asked, head, first.session, chain.reply_name(chain.replies[-1]), *chain.opening_names()}
    name = next((name for name in names_to_look_up(following) if name in known), None)
    return trace(following, name and (name, replace(record, seen=seen, **fields)))


@pytest.mark.parametrize(
    ("reply", "following", "kin"),
    [
        (REPLY, turn(SYSTEM, QUESTION, REPLY, OTHER), Kin.NEXT),
        (REPLY, turn(SYSTEM, QUESTION, REPLY, OTHER, headers={"x-session-id": "another"}), Kin.NEXT),
        (REPLY, turn(SYSTEM, OTHER, REPLY, OTHER), Kin.EDIT),
        (CALL, turn(SYSTEM, OTHER, CALL, RESULT), Kin.EDIT),
        (REPLY, turn(SYSTEM, QUESTION), Kin.BRANCH),
        (REPLY, turn(SYSTEM, QUESTION, REPLY | {"content": "edited"}, OTHER), Kin.BRANCH),
        (REPLY, turn(OTHER, headers={"session-id": "s"}), Kin.ASIDE),
        (REPLY, turn(TITLER, QUESTION, REPLY, OTHER), Kin.ASIDE),
        (CALL, turn(TITLER, OTHER, CALL, RESULT), Kin.ASIDE),
        (REPLY, turn(SYSTEM, OTHER), Kin.NEW),
        (REPLY, turn(SYSTEM, REPLY | {"content": "canned"}, OTHER), Kin.NEW),
        (REPLY, turn(TITLER, OTHER, REPLY, OTHER), Kin.NEW),
    ],
)
def test_how_a_turn_relates_to_an_earlier_one(reply, following, kin):
    lineage = after(turn(SYSTEM, QUESTION, headers=SESSION), reply, following)
    assert (lineage.kin, lineage.conversation) == (kin, "old" if kin in (Kin.NEXT, Kin.EDIT) else "new")
    assert lineage.one_off == (kin is Kin.ASIDE)
    assert lineage.shared_tokens <= lineage.tokens
    assert (lineage.shared_tokens == 500) == (kin is Kin.NEXT)


def test_the_opening_of_a_conversation_that_has_moved_on_starts_a_new_one():
    twin = turn(SYSTEM, QUESTION)
    lineage = trace(twin, (twin.chain.tip.digest, Conversation("old", "w", "later reply", asked="later request")))
    assert (lineage.kin, lineage.succeeds, lineage.relative.id) == (Kin.NEW, None, "old")


def test_a_sub_agent_gives_way_for_as_long_as_its_agent_is_live():
    opening = turn(TITLER, OTHER, headers=SESSION)
    until = after(turn(SYSTEM, QUESTION, headers=SESSION), CALL, opening).aside_until
    step = turn(TITLER, OTHER, CALL, RESULT, headers=SESSION)
    steps = [step, replace(step, time=step.time + LIVE_S + 1)]
    assert [after(opening, CALL, one, aside_until=until).one_off for one in steps] == [True, False]
