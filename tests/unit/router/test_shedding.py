from contextlib import ExitStack

import pytest

from cairn_router.scheduling.shedding import MIN_SHARE, LoadShedder


class Router:
    def __init__(self, stack, **open_requests):
        self.now = 0
        self.shedder = LoadShedder(lambda: self.now)
        for team, count in open_requests.items():
            for _ in range(count):
                stack.enter_context(self.shedder.request_of(team))

    def refusals(self, *rounds_s, team="a"):
        """Of a request in each round of the event loop."""
        refused = []
        for round_s in rounds_s:
            self.now += round_s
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


def test_only_a_team_with_its_share_of_the_open_requests_is_refused(stack):
    router = Router(stack, a=1000, b=100)
    router.refusals(*[0.11] * 3)
    assert [router.shedder.refuses(team) for team in "abc"] == [True, False, False]
    assert not any(Router(stack, a=MIN_SHARE - 1).refusals(*[1] * 10))
