from contextlib import ExitStack

import pytest

from cairn_router.scheduling.shedding import MIN_OPEN, LoadShedder


class Router:
    def __init__(self, stack, **open_requests):
        self.now = 0
        self.shedder = LoadShedder(lambda: self.now)
        for team, count in open_requests.items():
            for _ in range(count):
                self.note = stack.enter_context(self.shedder.request_of(team))

    def refusals(self, *rounds_s, team="a"):
        """Of a request in each round of the event loop."""
        refused = []
        for round_s in rounds_s:
            self.now += round_s
            self.shedder.tick()
            self.note(0)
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
    ("pieces", "refused"),
    [([], ["a"]), ([2**25] * 20, ["b"]), ([100] * 10_000, ["b"]), ([100] * 500, ["a", "b"])],
    ids=["requests", "large bodies", "streams", "alike"],
)
def test_the_teams_that_make_the_work_are_refused(stack, pieces, refused):
    router = Router(stack, a=40, b=2)
    for size in pieces:
        router.note(size)
    router.refusals(*[0.11] * 3)
    assert list(filter(router.shedder.refuses, "abc")) == refused


def test_a_router_that_is_slow_with_few_requests_refuses_none(stack):
    assert not any(Router(stack, a=MIN_OPEN - 1).refusals(*[1] * 10))
