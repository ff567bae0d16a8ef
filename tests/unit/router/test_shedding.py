import asyncio
import types
from contextlib import ExitStack, closing

import pytest

from cairn_router.scheduling.shedding import MIN_OPEN, LoadShedder


class Router:
    def __init__(self, stack, **open_requests):
        self.now, self.requests = 0, {}
        self.shedder = LoadShedder(lambda: self.now)
        for team, count in open_requests.items():
            for _ in range(count):
                self.requests[team] = stack.enter_context(closing(self.shedder.run(team, self.request())))
                next(self.requests[team])

    @types.coroutine
    def request(self):
        while True:
            step_s = yield
            self.now += step_s

    def refusals(self, *rounds_s, team="a"):
        """Of a request in each round of the event loop."""
        refused = []
        for round_s in rounds_s:
            self.requests[team].send(round_s)
            self.shedder.tick()
            refused.append(self.shedder.refuses(team))
        return refused


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


def test_a_long_pause_or_a_short_burst_refuses_nothing(stack):
    assert not any(Router(stack, a=1000).refusals(0.01, 5, 0.01, 0.5, 0.5, 0.01, *[0.05] * 5, 0.01))


def test_a_flood_is_refused_in_each_late_round_until_it_has_passed(stack):
    router = Router(stack, a=1000)
    assert router.refusals(*[0.11] * 4) == [False, False, True, True]
    assert router.refusals(*[0.01, 0.1] * 50) == [False, True] * 50
    assert not any(router.refusals(*[0.01] * 300, 0.1))


@pytest.mark.parametrize(
    ("steps_s", "refused"),
    [([], ["a"]), ([0.2] * 20, ["b"]), ([0.0002] * 10_000, ["b"]), ([0.1] * 4, ["a", "b"])],
    ids=["requests", "costly bodies", "streams", "alike"],
)
def test_the_teams_that_make_the_work_are_refused(stack, steps_s, refused):
    router = Router(stack, a=40, b=2)
    for step_s in steps_s:
        router.requests["b"].send(step_s)
    router.refusals(*[0.11] * 3)
    assert list(filter(router.shedder.refuses, "abc")) == refused


def test_a_router_that_is_slow_with_few_requests_refuses_none(stack):
    assert not any(Router(stack, a=MIN_OPEN - 1).refusals(*[1] * 10))


async def test_a_team_that_has_stalled_the_router_waits_until_the_others_have_run(stack):
    router = Router(stack, a=1, b=1)
    router.refusals(0.01, 0.6)
    waits = [asyncio.create_task(router.shedder.let_others_run(team)) for team in "ab"]
    await asyncio.sleep(0.05)
    assert [wait.done() for wait in waits] == [False, True]
    router.refusals(0.01)
    async with asyncio.timeout(5):
        await waits[0]


async def test_a_timed_request_is_cancelled_and_fails_as_any_other():
    async def request():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.sleep(5)
        raise KeyError

    with pytest.raises(KeyError):
        await LoadShedder().run("a", request())
