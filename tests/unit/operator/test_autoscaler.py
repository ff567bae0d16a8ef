import math
import random
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from cairn_crds.model_deployment import ModelDeploymentSpec
from cairn_operator.autoscaler import Autoscaler
from cairn_operator.autoscaling import Scaled
from cairn_store.demand import Demand

START_S, STEP_S = 300, 10


def sizes_for(needs, size=1, least=1, most=100):
    autoscaler = Autoscaler(size, 0)
    return [autoscaler.update(step * STEP_S, need, least, most, START_S) for step, need in enumerate(needs)]


def changes(sizes):
    return [after - before for before, after in pairwise(sizes) if after != before]


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=200), st.integers(0, 30), st.integers(1, 5))
def test_a_pool_keeps_to_its_bounds_and_never_shrinks_soon_after_it_has_grown(needs, size, least):
    sizes = sizes_for(needs, size, least, 20)
    assert all(least <= one <= 20 for one in sizes)
    for step in range(1, len(sizes)):
        if sizes[step] > sizes[step - 1]:
            assert min(sizes[step : step + START_S // STEP_S]) == sizes[step]


def test_a_need_that_wavers_at_a_boundary_changes_the_size_once():
    chance = random.Random(0)
    assert changes([4, *sizes_for([3.4 + chance.uniform(-0.3, 0.3) for _ in range(1000)], size=4)]) == [1]


def test_a_queue_that_grows_while_workers_start_asks_for_no_more_than_twice_as_many():
    assert set(sizes_for([4 + step for step in range(START_S // STEP_S)], size=2)) == {4}


def test_over_a_day_it_has_workers_ready_in_time_and_few_to_spare():
    chance, day = random.Random(0), 86_400 // STEP_S
    needs = [(11 - 9 * math.cos(2 * math.pi * step / day)) * chance.uniform(0.9, 1.1) for step in range(day)]
    sizes = sizes_for(needs, size=3)
    ready = [min(sizes[max(0, step - START_S // STEP_S) : step + 1]) for step in range(day)]
    assert sum(sizes) <= 1.25 * sum(map(math.ceil, needs))
    assert all(count >= need for count, need in zip(ready, needs, strict=True))


def scaled(engine="vllm", is_up=True, **pools):
    spec = ModelDeploymentSpec.model_validate({"model": {"source": "hf://a/b"}, "engine": {"type": engine}} | pools)
    one = Scaled(spec, 0, {}, is_up=is_up)

    def at(now, demand):
        one.update(now, demand)
        return tuple(one.sizes.values())

    return at


TO_ZERO = {"autoscaling": {"minReplicas": 0, "maxReplicas": 4, "idleTimeout": "10m"}}


def test_both_pools_go_when_the_model_is_idle_and_come_back_with_a_request():
    at = scaled(prefill={"replicas": 2}, decode=TO_ZERO | {"replicas": 3})
    assert [at(now, Demand()) for now in (0, 299, 301, 600)] == [(2, 3), (2, 3), (2, 1), (0, 0)]
    assert at(700, Demand(in_use=True)) == (2, 1)


def test_with_no_word_from_the_routers_nothing_shrinks_and_nothing_sleeps():
    at = scaled(decode=TO_ZERO | {"replicas": 3})
    assert [at(0, None), at(1000, None), at(1002, Demand(own={"decode": 1}))] == [(3,), (3,), (3,)]
    assert [at(2000, Demand()), at(2010, None), at(2040, None)] == [(0,), (0,), (1,)]


def test_a_pool_that_is_still_starting_is_not_idle():
    at = scaled(decode=TO_ZERO, is_up=False)
    assert [at(now, Demand()) for now in (0, 1000, 1799, 2400)] == [(1,), (1,), (1,), (0,)]


def test_a_prefill_pool_goes_to_zero_alone_only_where_decode_can_do_without():
    assert [scaled(engine, prefill=TO_ZERO)(600, Demand()) for engine in ("vllm", "sglang")] == [(0, 1), (1, 1)]


def test_routers_add_their_own_requests_and_share_their_view_of_memory():
    routers = [
        Demand(False, {"decode": 1}, {"decode": 3}, {"a": 5}),
        Demand(True, {"decode": 2}, {"decode": 4}, {"a": 6}),
    ]
    whole = Demand.of_all(routers)
    assert (whole.in_use, whole.need("decode"), whole.need("prefill"), whole.live_tokens) == (True, 7, 0, {"a": 11})
