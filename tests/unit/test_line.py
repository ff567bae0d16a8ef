import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_router.errors import ApiError
from cairn_router.line import MOST_WAITING, Line
from cairn_router.load import places
from cairn_worker.wire import Status


class Crowd:
    def __init__(self, size):
        self.line, self.order, self.tasks = Line(), [], []
        self.line.resize(size)

    async def arrive(self, teams):
        async def stay(team):
            await self.line.enter(team)
            self.order.append((team, asyncio.current_task()))
            try:
                await asyncio.Event().wait()
            finally:
                self.line.leave(team)

        self.tasks += [asyncio.create_task(stay(team)) for team in teams]
        await asyncio.sleep(0)

    async def leave(self, task):
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0)


async def test_a_flood_keeps_no_other_team_waiting():
    crowd = Crowd(2)
    await crowd.arrive("aaaaaabbc")
    for position in range(7):
        await crowd.leave(crowd.order[position][1])
    assert "".join(team for team, _ in crowd.order) == "aabacbaaa"


async def test_only_the_team_that_fills_the_line_is_refused():
    crowd = Crowd(1)
    await crowd.arrive("a" * (MOST_WAITING + 2) + "b")
    with pytest.raises(ApiError, match="team a") as refusal:
        await crowd.tasks[-2]
    assert (refusal.value.status, refusal.value.limit, crowd.line.waiting) == (429, "queue", MOST_WAITING + 1)


@given(st.integers(1, 3), st.text("abc", max_size=10), st.randoms())
def test_no_place_is_lost_or_left_idle_whoever_leaves_when(size, teams, random):
    async def play():
        crowd = Crowd(size)
        await crowd.arrive(teams)
        random.shuffle(crowd.tasks)
        while crowd.tasks:
            served = min(size, len(crowd.tasks))
            assert (crowd.line.served, crowd.line.waiting) == (served, len(crowd.tasks) - served)
            # Two at once, so that one may leave just as it is called.
            await asyncio.gather(*(crowd.leave(crowd.tasks.pop()) for _ in crowd.tasks[-2:]))
        assert (crowd.line.served, crowd.line.waiting) == (0, 0)

    asyncio.run(play())


def test_places_follow_what_an_engine_reports():
    assert places(Status("", slots=4), 0) == 4
    assert places(Status(""), 0) == math.inf
    assert places(Status("", free_tokens=1, running=100), 50) == 150
    assert places(Status("", free_tokens=1, running=100, waiting=28), 50) == 30
