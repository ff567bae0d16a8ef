import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines.wire import Report, Status
from cairn_router.fleet.load import Load
from cairn_router.scheduling.placement import MOVE_MARGIN_S, Candidate, Demand, crowding_s, open_to, rank, wait_s

TURN = Demand(tokens=50_000, held_tokens=49_000, holder="home", settled=True)


def fleet(names):
    numbers = (st.floats(10, 1e5), st.integers(0, 10**6), st.floats(0, 100), st.none() | st.floats(1e3, 1e7))
    return st.tuples(*(st.builds(Candidate, st.just(name), *numbers) for name in names))


def test_the_wait_is_the_queue_the_fetch_and_the_missing_tokens():
    assert wait_s(TURN, Candidate("home", 1000, queued_tokens=500, slot_wait_s=2)) == 3.5
    assert wait_s(TURN, Candidate("other", 1000)) == 50
    assert wait_s(TURN, Candidate("other", 1000, fetch_tokens_per_s=49_000)) == 2


@pytest.mark.parametrize(
    ("queued_tokens", "fetch_tokens_per_s", "chosen"),
    [(500, 1e6, "home"), (5000, 1e6, "other"), (5000, None, "home"), (60_000, None, "other")],
)
def test_a_turn_leaves_home_only_for_a_clear_gain(queued_tokens, fetch_tokens_per_s, chosen):
    workers = [Candidate("home", 1000, queued_tokens), Candidate("other", 1000, fetch_tokens_per_s=fetch_tokens_per_s)]
    assert rank(TURN, workers)[0].name == chosen


@pytest.mark.parametrize(
    ("demand", "chosen"), [(Demand(500), "agents"), (Demand(20_000), "queue"), (Demand(20_000, one_off=True), "agents")]
)
def test_a_long_new_conversation_keeps_away_from_running_agents(demand, chosen):
    workers = [Candidate("agents", 1000, requests=3), Candidate("queue", 1000, queued_tokens=5000, requests=1)]
    assert rank(demand, workers)[0].name == chosen


@given(fleet(["a", "b", "home"]))
def test_the_choice_is_within_the_margin_of_the_best_in_any_order(workers):
    chosen = rank(TURN, workers)[0]
    assert chosen == rank(TURN, reversed(workers))[0]
    assert wait_s(TURN, chosen) <= min(wait_s(TURN, worker) for worker in workers) + MOVE_MARGIN_S + 1e-9


def test_load_counts_a_request_as_queued_until_its_first_token():
    load = Load()
    with load.track(700) as tracked, load.track(300):
        assert (load.active, load.queued_tokens) == (2, 1000)
        assert load.slot_wait_s(Status("", slots=3)) == 0 < load.slot_wait_s(Status("", slots=2))
        load.first_token(tracked)
        assert (load.active, load.queued_tokens) == (2, 300)
    assert (load.active, load.queued_tokens) == (0, 0)


def test_a_ticket_that_is_closed_early_is_released_once():
    load = Load()
    with load.track(700), load.track(300) as tracked:
        tracked.close()
        assert (load.active, load.queued_tokens) == (1, 700)
    assert (load.active, load.queued_tokens) == (0, 0)


def test_the_prefill_speed_follows_what_was_measured():
    now = [0.0]
    load = Load(lambda: now[0])
    with load.track(5000) as tracked:
        now[0] += 50
        load.first_token(tracked)
        load.observe_reply(tracked, 5000)
    assert load.prefill_tokens_per_s.value == pytest.approx(100, rel=0.02)


def test_slow_handovers_stop_and_are_tried_again():
    now = [0.0]
    load = Load(lambda: now[0])
    for _ in range(3):
        assert load.transfers_pay
        load.observe_transfers(Report(0, handed_over=True, compute_s=1, transfer_s=3))
    assert not load.transfers_pay
    now[0] += 60
    assert load.transfers_pay
    load.observe_transfers(Report(0, handed_over=True, compute_s=10, transfer_s=0.1))
    assert load.transfers_pay


def test_a_reply_that_is_not_streamed_leaves_the_queue_when_its_first_token_is_due():
    now = [0.0]
    load = Load(lambda: now[0])
    with load.track(10_000, watched=False):
        assert load.queued_tokens == 10_000
        now[0] += 10_001 / load.prefill_tokens_per_s.value
        assert (load.active, load.queued_tokens) == (1, 0)


def test_hand_overs_that_keep_failing_are_only_tried_now_and_then():
    now = [0]
    load = Load(lambda: now[0])
    for _ in range(3):
        assert load.transfers_pay
        load.observe_transfers(Report(0, handover_failed=True))
    assert (load.transfers_pay, load.transfer_trouble) == (False, "the last 3 hand-overs failed")
    now[0] = 31
    assert load.transfers_pay
    load.observe_transfers(Report(0, handed_over=True, compute_s=1))
    assert load.transfer_trouble is None


def test_an_engines_own_queue_counts_whoever_sent_it():
    load = Load()
    assert load.slot_wait_s(Status("", running=4)) == 0
    assert load.slot_wait_s(Status("", running=4, waiting=8)) == 2 * load.seconds_per_request.value


def test_a_full_cache_turns_new_conversations_away_and_costs_others_a_wait():
    full, free = (Candidate(name, 1000, free_tokens=room, request_s=30) for name, room in (("a", 10), ("b", 10**6)))
    demand = Demand(2000)
    assert (open_to(demand, [full, free]), open_to(demand, [full])) == ([free], [full])
    assert wait_s(demand, full) == wait_s(demand, free) + 30


def test_a_crowd_counts_for_seconds_however_long_the_new_conversation():
    """If it grew with the prompt, a worker would draw long prompts whatever its queue."""
    assert [crowding_s(Demand(tokens)) for tokens in (0, 20_000)] == [2, 2]
    assert crowding_s(Demand(20_000, one_off=True)) < 0.1
    assert crowding_s(Demand(20_000, 19_000, "a", settled=True)) == 0
