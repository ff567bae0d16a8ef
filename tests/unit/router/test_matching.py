import pytest
from msgspec.structs import replace

from cairn_engines.wire import CHAT_PATH, LIVE_S
from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.history import History
from cairn_prompt.policy import Policy, Rules
from cairn_prompt.restoration import StoredReply
from cairn_router.conversation.matching import Relation, match_turn, names_to_look_up
from cairn_router.conversation.turn import Turn
from cairn_store.catalog import Deployment, TeamEntry
from cairn_store.conversations import Conversation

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
    seen = seen.after(StoredReply.of(reply), chain)
    asked, head = first.chain.tip.digest, chain.system.digest
    record = Conversation("old", "w", chain.tip.digest, tokens=500, size=chain.tip.size, asked=asked, head=head)
    known = {chain.tip.digest, asked, head, first.session, chain.reply_name(chain.replies[-1]), *chain.opening_names()}
    name = next((name for name in names_to_look_up(following) if name in known), None)
    return match_turn(following, name and (name, replace(record, seen=seen, **fields)))


@pytest.mark.parametrize(
    ("reply", "following", "relation"),
    [
        (REPLY, turn(SYSTEM, QUESTION, REPLY, OTHER), Relation.NEXT),
        (REPLY, turn(SYSTEM, QUESTION, REPLY, OTHER, headers={"x-session-id": "another"}), Relation.NEXT),
        (REPLY, turn(SYSTEM, OTHER, REPLY, OTHER), Relation.EDIT),
        (CALL, turn(SYSTEM, OTHER, CALL, RESULT), Relation.EDIT),
        (REPLY, turn(SYSTEM, QUESTION), Relation.BRANCH),
        (REPLY, turn(SYSTEM, QUESTION, REPLY | {"content": "edited"}, OTHER), Relation.BRANCH),
        (REPLY, turn(OTHER, headers={"session-id": "s"}), Relation.SIDE_REQUEST),
        (REPLY, turn(TITLER, QUESTION, REPLY, OTHER), Relation.SIDE_REQUEST),
        (CALL, turn(TITLER, OTHER, CALL, RESULT), Relation.SIDE_REQUEST),
        (REPLY, turn(SYSTEM, OTHER), Relation.NEW),
        (REPLY, turn(SYSTEM, REPLY | {"content": "canned"}, OTHER), Relation.NEW),
        (REPLY, turn(TITLER, OTHER, REPLY, OTHER), Relation.NEW),
    ],
)
def test_how_a_turn_relates_to_an_earlier_one(reply, following, relation):
    match = after(turn(SYSTEM, QUESTION, headers=SESSION), reply, following)
    assert (match.relation, match.conversation) == (
        relation,
        "old" if relation in (Relation.NEXT, Relation.EDIT) else "new",
    )
    assert match.one_off == (relation is Relation.SIDE_REQUEST)
    assert match.shared_tokens <= match.tokens
    assert (match.shared_tokens == 500) == (relation is Relation.NEXT)


def test_the_opening_of_a_conversation_that_has_moved_on_starts_a_new_one():
    twin = turn(SYSTEM, QUESTION)
    match = match_turn(twin, (twin.chain.tip.digest, Conversation("old", "w", "later reply", asked="later request")))
    assert (match.relation, match.succeeds, match.previous.id) == (Relation.NEW, None, "old")


@pytest.mark.parametrize(("opening", "opens"), [(1, False), (3, True), (9, True)])
def test_a_branch_from_within_a_first_request_opens_a_conversation(opening, opens):
    match = after(turn(SYSTEM, QUESTION, REPLY, QUESTION), CALL, turn(SYSTEM, QUESTION, REPLY, OTHER), opening=opening)
    assert (match.relation, match.opens, match.opening) == (Relation.BRANCH, opens, min(opening, 3))


def test_a_sub_agent_gives_way_for_as_long_as_its_agent_is_live():
    opening = turn(TITLER, OTHER, headers=SESSION)
    until = after(turn(SYSTEM, QUESTION, headers=SESSION), CALL, opening).aside_until
    step = turn(TITLER, OTHER, CALL, RESULT, headers=SESSION)
    steps = [step, replace(step, time=step.time + LIVE_S + 1)]
    assert [after(opening, CALL, one, aside_until=until).one_off for one in steps] == [True, False]
