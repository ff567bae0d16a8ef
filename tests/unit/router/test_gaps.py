import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cairn_bench.workload import READ_TOOL
from cairn_engines.wire import CHAT_PATH
from cairn_router.conversation.gaps import Gaps, awaited_after, best_hold_s
from cairn_router.conversation.matching import Match, Relation
from cairn_router.conversation.turn import Turn
from cairn_store.catalog import Deployment, TeamEntry
from cairn_store.conversations import Conversation

ANSWER = {"content": "Done."}


def call(name):
    return {"tool_calls": [{"function": {"name": name}}]}


def turn_at(time, text="Go", team="a", **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    return replace(Turn.read("r", CHAT_PATH, {}, body, TeamEntry(team), Deployment("m", (), "")), time=time)


def arrive(gaps, reply, gap_s, attended=False, **fields):
    turn = turn_at(gap_s, **fields)
    previous = Conversation("c", "w", "tip", awaited=awaited_after(turn, reply), attended=attended)
    return gaps.note_arrival(turn, Match(Relation.NEXT, "c", previous, 0))


def test_each_tool_of_each_team_gets_a_hold_of_its_own():
    gaps = Gaps()
    for _ in range(8):
        for name, gap_s in {"read": 1, "test": 12, "deploy": 600}.items():
            arrive(gaps, call(name), gap_s)
    awaited = [awaited_after(turn_at(0), call(name)) for name in ("read", "test", "deploy")]
    assert [gaps.hold_s("a", one, 30) for one in awaited] == [1.5, 15.25, 0]
    assert [gaps.hold_s("b", one, 30) for one in awaited] == [10, 10, 10]
    assert gaps.hold_s("b", awaited[0], 3) == 3


@pytest.mark.parametrize(("followed_of_4", "hold_s"), [(0, 0), (1, 1.5), (4, 1.5)])
def test_a_call_that_no_result_ever_follows_gets_no_hold(followed_of_4, hold_s):
    gaps, awaited = Gaps(), awaited_after(turn_at(0), call("extract"))
    for number in range(100):
        gaps.note_reply("a", awaited, 2 * number)
        if number % 4 < followed_of_4:
            arrive(gaps, call("extract"), 1)
    assert gaps.hold_s("a", awaited, 30) == hold_s


def test_neither_one_off_requests_nor_a_stopped_batch_undo_what_was_learned():
    gaps, awaited = Gaps(), awaited_after(turn_at(0), call("read"))
    for _ in range(32):
        arrive(gaps, call("read"), 5)
    for number in range(1000):
        gaps.note_reply("a", f"answer {number}", 0)
    for now in [0] * 40 + [100]:
        gaps.note_reply("a", awaited, now)
    assert gaps.hold_s("a", awaited, 30) == 6.5


def test_new_calls_are_learned_however_much_is_known():
    gaps, extractions = Gaps(), [awaited_after(turn_at(0), call(name)) for name in ("extract", "classify")]
    for number in range(1000):
        arrive(gaps, call(f"tool {number}"), 5)
    for now in range(100):
        for awaited in extractions:
            gaps.note_reply("a", awaited, now)
    assert [gaps.hold_s("a", awaited, 30) for awaited in extractions] == [0, 0]


def test_a_turn_that_comes_to_another_router_is_not_missed():
    routers, awaited = [Gaps(), Gaps(), Gaps()], awaited_after(turn_at(0), call("read"))
    for number in range(99):
        routers[number % 3].note_reply("a", awaited, 12 * number)
        arrive(routers[(number + 1) % 3], call("read"), 12)
    assert [gaps.hold_s("a", awaited, 20) for gaps in routers] == [15.25] * 3


def test_a_rare_long_gap_is_not_waited_for_if_that_costs_more_than_it_saves():
    assert best_hold_s([1] * 8 + [25, 300], 30) == 1.5
    assert best_hold_s([1] * 8 + [10, 300], 30) == 12.75


def test_gaps_on_both_sides_of_the_limit_get_no_hold_that_would_end_just_too_soon():
    assert best_hold_s([10, 10, 12], 11) == 0


def test_a_tool_that_takes_over_a_minute_gets_no_hold_however_large_the_cache():
    assert best_hold_s([90] * 8, 200) == 0


def test_a_rare_slow_call_lengthens_the_hold_and_not_the_usual_gap():
    gaps, awaited = Gaps(), awaited_after(turn_at(0), call("read"))
    for gap_s in [0.3] * 31 + [6]:
        arrive(gaps, call("read"), gap_s)
    assert (gaps.hold_s("a", awaited, 30), gaps.usual_s("a", awaited)) == (7.75, 0.3)


@given(st.lists(st.floats(0, 1000), max_size=32), st.floats(0.1, 100))
def test_no_hold_is_longer_than_can_pay(gaps, limit_s):
    assert best_hold_s(gaps, limit_s) <= limit_s


@pytest.mark.parametrize(("text", "by_person"), [("Fix the test.", True), ("word " * 1000, False)])
def test_a_person_opens_with_few_words(text, by_person):
    assert Gaps().note_arrival(turn_at(0, text), Match(Relation.NEW, "c", None, 0)).by_person == by_person


def test_a_persons_turn_follows_an_answer_and_its_tool_loop_stays_attended():
    gaps, tools = Gaps(), {"tools": [READ_TOOL]}
    assert [arrive(gaps, ANSWER, gap_s, **tools).by_person for gap_s in (0.5, 20)] == [False, True]
    step = arrive(gaps, call("read"), 20, attended=True, **tools)
    assert (step.by_person, step.attended) == (False, True)


def test_an_agent_without_tools_is_no_person_even_after_a_slow_step():
    gaps = Gaps()
    assert [arrive(gaps, ANSWER, gap_s).by_person for gap_s in (20, 0.5, 20)] == [True, False, False]


def test_nor_are_its_next_conversations_however_short_their_tasks():
    gaps, opening = Gaps(), Match(Relation.NEW, "c", None, 0)
    arrive(gaps, ANSWER, 0.5)
    assert [gaps.note_arrival(turn_at(0, team=team), opening).by_person for team in "ab"] == [False, True]


def test_a_call_without_a_function_is_still_a_tool():
    assert awaited_after(turn_at(0), {"tool_calls": [{"function": None}]}) == awaited_after(turn_at(0), call(None))
