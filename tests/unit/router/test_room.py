import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cairn_router.scheduling.room import Cache, Need, fits, has_room, roomy, used_tokens
from cairn_store.holds import Hold

NOW, CAPACITY = 100, 10_000


def hold(name, tokens, group="a", idle_s=None, prefix=0):
    return Hold(0, name, group, tokens, ((f"{group} {prefix}", prefix),), None if idle_s is None else NOW - idle_s)


def runs(turn, *holds, at_home=False, **need):
    return has_room(Need(turn, NOW, **need), Cache(CAPACITY, holds, 1000), at_home=at_home)


def test_a_shared_system_prompt_counts_once():
    assert (
        used_tokens([hold("1", 900, prefix=500), hold("2", 700, prefix=500), hold("3", 600, "b", prefix=500)]) == 1700
    )


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=4), max_size=8))
def test_nested_prefixes_count_as_a_tree_does(prompts):
    starts = [["".join(blocks[: end + 1]) for end in range(len(blocks))] for blocks in prompts]
    holds = [
        Hold(0, str(number), "a", 100 * len(its) + 7, tuple((start, 100 * len(start)) for start in its))
        for number, its in enumerate(starts)
    ]
    assert used_tokens(holds) == 100 * len(set().union(*starts)) + 7 * len(holds)


@pytest.mark.parametrize(("tokens", "new", "at_home"), [(2000, True, True), (3500, False, True), (3501, False, False)])
def test_a_newcomer_leaves_room_to_grow(tokens, new, at_home):
    assert runs(hold("n", tokens), hold("1", 6000)) == new
    assert runs(hold("n", tokens), hold("1", 6000), at_home=True) == at_home


def test_when_they_have_outgrown_the_cache_only_the_longest_idle_is_paused():
    holds = [hold("old", 3000, idle_s=0.3), hold("new", 3000, idle_s=0.2), hold("running", 3500)]
    assert not runs(hold("old", 3200), *holds, at_home=True)
    assert runs(hold("new", 3200), *holds, at_home=True, behind_others=True)


def test_a_turn_whose_state_may_still_be_there_passes_the_queue_if_it_fits():
    assert runs(hold("n", 3500), hold("1", 6000), at_home=True, behind_others=True)
    assert not runs(hold("n", 3501), hold("1", 6000), at_home=True, behind_others=True)


def test_a_branch_takes_its_parents_room():
    holds = [hold("parent", 5000, idle_s=0.1), hold("running", 4000)]
    assert runs(hold("branch", 5100), *holds, follows="parent")
    assert not runs(hold("branch", 5100), *holds)


def test_only_what_adds_little_passes_the_queue():
    full = hold("1", 9500, prefix=4000)
    assert runs(hold("n", 4400, prefix=4000), full, behind_others=True)
    assert not runs(hold("n", 4400), full)
    assert not runs(hold("n", 600), hold("1", 100), behind_others=True)


def test_another_group_gets_an_equal_share_and_a_person_one_turn_more():
    batch = hold("1", 9000)
    assert [runs(hold("n", tokens, "b"), batch) for tokens in (4000, 4001)] == [True, False]
    assert runs(hold("n", 6000, "b"), batch, by_person=True)
    assert not runs(hold("n", 1000, "b"), batch, hold("2", 4001, "b"), by_person=True)


def test_a_groups_first_conversation_goes_before_anothers_second():
    assert runs(hold("n", 6000, "b"), hold("1", 4000), hold("2", 4000))
    assert not runs(hold("n", 6000, "b"), hold("1", 4000), hold("2", 4000, "c"))


def test_a_hold_on_a_system_prompt_is_no_second_conversation():
    assert not runs(hold("n", 9000, "b"), hold("1", 6100, prefix=6000), hold("prompt", 6000, idle_s=0, prefix=6000))


def test_nor_is_it_a_first():
    prompt = hold("prompt", 1000, "b", idle_s=0, prefix=1000)
    assert runs(hold("n", 6000, "b", prefix=1000), hold("1", 4000), hold("2", 4000), prompt)


def test_a_team_gains_no_share_by_having_several_groups():
    crowd = [hold(group, 3000, group) for group in ("a", "a people", "a openings")]
    assert [runs(hold("n", tokens, "b"), *crowd, hold("b", 1000, "b")) for tokens in (3000, 3001)] == [True, False]


def test_a_very_large_turn_does_not_wait_for_short_requests():
    assert [runs(hold("n", 9000), hold("1", 200), hold("2", tokens)) for tokens in (512, 513)] == [True, False]


def test_a_worker_does_not_stand_idle_for_slow_tools():
    assert [runs(hold("n", 4000), hold("1", 9000, idle_s=idle_s)) for idle_s in (0.9, 1)] == [False, True]


def test_it_does_not_begin_to_for_tools_that_usually_take_longer_than_the_prompt():
    quick, slow = (replace(hold("1", 9000, idle_s=0), usual_gap_s=gap_s) for gap_s in (4, 4.1))
    assert [runs(hold("n", 4000), one) for one in (quick, slow)] == [False, True]
    assert not runs(hold("n", 4000), slow, hold("running", 600))


def test_no_turn_waits_for_conversations_that_will_not_be_held_anyway():
    slow = [replace(hold(name, 4500), fleeting=True) for name in "12"]
    assert runs(hold("n", 4000), *slow)
    assert not runs(hold("n", 4000), *slow, hold("quick", 600))


def test_prefill_ahead_evicts_no_hold():
    cache = Cache(CAPACITY, [hold("1", 6000, idle_s=50), hold("own", 3000, idle_s=1)], 1000)
    assert [fits(hold("own", tokens), cache) for tokens in (3500, 3501)] == [True, False]


def test_nor_does_it_when_it_writes_a_loop_again_without_its_reasoning():
    own, other = hold("own", 5000, idle_s=1), hold("1", 4000, idle_s=2)
    assert [fits(own, Cache(CAPACITY, [own, other], 1000), 1, tokens) for tokens in (500, 501)] == [True, False]
    assert fits(own, Cache(CAPACITY, [own], 1000), 1, 5000)


@given(st.integers(1, 10**6))
def test_any_turn_runs_on_an_empty_worker(tokens):
    assert runs(hold("n", tokens))


@given(st.lists(st.integers(513, 8000), min_size=1))
def test_a_batch_that_starts_at_once_never_overfills_the_cache(sizes):
    holds = []
    for name, tokens in enumerate(sizes):
        if runs(turn := hold(str(name), tokens), *holds):
            holds.append(turn)
    assert 0 < used_tokens(holds) <= 0.8 * CAPACITY


def test_newcomers_pass_a_large_turn_on_half_empty_workers_but_leave_it_the_emptiest():
    caches = [Cache(CAPACITY, [hold("1", tokens)], 1000) for tokens in (4000, 2000, 4001)]
    assert roomy(Need(hold("n", 1000), NOW, behind_others=True), caches) == [True, False, False]
    assert roomy(Need(hold("n", 1000), NOW), caches) == [True] * 3
