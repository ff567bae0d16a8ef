"""Telling a worker that fails or hangs from one that is slow, on a clock that the tests advance."""

import asyncio
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cairn_engines.pending_calls import HUNG_S
from cairn_engines.retention import Retention
from cairn_engines.vllm.metrics import Metrics
from cairn_engines.watchdog import Watchdog
from cairn_router.fleet.health import Health


@dataclass
class Clock:
    now: float = 0

    def __call__(self):
        return self.now


def test_three_strikes_allow_an_ejection_and_each_relapse_doubles_its_time():
    health = Health(clock := Clock())
    assert [health.count_failure(), health.count_failure(), health.ejected] == [False, False, False]
    for seconds in (5, 10, 20, 40, 80, 120, 120):
        assert (health.count_failure(), health.eject()) == (True, seconds)
        clock.now += seconds - 0.5
        assert (health.count_failure(), health.ejected) == (False, True), (
            "a request that was under way does not prolong it"
        )
        clock.now += 0.5
        assert not health.ejected
    health.served()
    assert ([health.count_failure() for _ in range(3)], health.eject()) == ([False, False, True], 5)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["count_failure", "count_failure", "count_failure", "served", 1, 7, 200]), max_size=60))
def test_only_failures_in_a_row_eject_and_never_for_good(events):
    health, in_a_row = Health(clock := Clock()), 0
    for event in events:
        if isinstance(event, int):
            clock.now += event
        else:
            if getattr(health, event)():
                health.eject()
            in_a_row = in_a_row + 1 if event == "count_failure" else 0
        if event == "count_failure":
            assert health.ejected == (in_a_row >= 3)
        elif event in ("served", 200):
            assert not health.ejected


async def test_waits_end_only_once_neither_probes_nor_output_are_heard():
    health = Health(clock := Clock())

    async def wait():
        async with health.pending.unless_hung():
            await asyncio.Event().wait()

    pending = [asyncio.create_task(wait()) for _ in range(3)]
    await asyncio.sleep(0)
    for _ in range(3):
        health.heard()
        clock.now += HUNG_S - 1
        health.unheard()
    assert len(health.pending) == 3
    clock.now += 1
    health.unheard()
    health.unheard()
    assert [type(error) for error in await asyncio.gather(*pending, return_exceptions=True)] == [TimeoutError] * 3
    assert not health.pending


async def test_a_wait_that_ends_just_as_it_is_given_up_cancels_nothing_later():
    health = Health()
    async with health.pending.unless_hung():
        health.pending.give_up()
    await asyncio.sleep(0.001)
    assert not asyncio.current_task().cancelling()


def probes(watchdog, clock, gauges, seconds):
    """The times, from now, at which it wants a test, and whether it ends up stuck."""
    tests = []
    for second in range(seconds + 1):
        watchdog.observe(gauges.progress, gauges.busy)
        tests += [second] * watchdog.wants_test()
        clock.now += second < seconds
    return tests, watchdog.stuck


def test_an_idle_engine_is_never_doubted():
    assert probes(Watchdog(clock := Clock()), clock, Metrics(), 1000) == ([], False)


@pytest.mark.parametrize("gauges", [Metrics(running=1), Metrics(waiting=1)])
def test_an_engine_that_stands_still_with_work_is_tested_and_then_stuck(gauges):
    assert probes(Watchdog(clock := Clock()), clock, gauges, 121) == ([31, 62, 93], True)


def test_a_test_that_was_lost_does_not_leave_a_sound_engine_stuck():
    watchdog = Watchdog(clock := Clock())
    watchdog.observe(Metrics().progress, busy=False)
    watchdog.asked()
    assert probes(watchdog, clock, Metrics(), 200)[1]
    assert probes(watchdog, clock, Metrics(), 31)[0], "it gets no requests, so only a test can move its gauges"
    assert probes(watchdog, clock, Metrics(computed_tokens=2), 200) == ([], False)


def test_an_engine_that_passes_its_test_is_sound_though_it_has_no_gauges():
    watchdog = Watchdog(clock := Clock())
    watchdog.observe(Metrics().progress, busy=False)
    watchdog.asked()
    assert probes(watchdog, clock, Metrics(), 31) == ([31], False)
    watchdog.computed()
    assert probes(watchdog, clock, Metrics(), 200) == ([], False)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 120), st.sampled_from(["cache_use", "computed_tokens"])), max_size=20))
def test_an_engine_that_moves_every_two_minutes_is_never_stuck(steps):
    watchdog = Watchdog(clock := Clock())
    for number, (pause_s, gauge) in enumerate(steps, 1):
        watchdog.asked()
        assert not probes(watchdog, clock, Metrics(running=1, **{gauge: number}), pause_s)[1]


async def test_tests_of_an_engine_end_with_the_task_that_probes_it(monkeypatch):
    monkeypatch.setattr("cairn_engines.retention._WAIT_S", 0)
    watchdog, retention = Watchdog(clock := Clock()), Retention("w", asyncio.Event().wait)

    async def watch():
        watchdog.observe(1, busy=True)
        clock.now += 31
        watchdog.check(1, True, asyncio.Event().wait)
        await retention.learn("a run")
        return asyncio.all_tasks() - before - {asyncio.current_task()}

    before = asyncio.all_tasks()
    tests = await asyncio.create_task(watch())
    await asyncio.wait(tests, timeout=10)
    assert [test.cancelled() for test in tests] == [True, True]
