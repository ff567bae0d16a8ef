import asyncio
from types import SimpleNamespace

import pytest
from starlette.responses import Response

from cairn_router.api.read_limits import ReadLimits
from cairn_router.scheduling.body_budget import BASE_BYTES, BodyBudget
from cairn_router.scheduling.shedding import LoadShedder
from cairn_store.catalog import TeamEntry


class SlowClients:
    def __init__(self):
        auth = SimpleNamespace(admit=lambda headers, _: TeamEntry(headers["team"]))
        budget = BodyBudget(SimpleNamespace(deployments=()))
        self.app = ReadLimits(Response(b"records"), auth, None, budget, LoadShedder())
        self.answered, self.drained = [], asyncio.Event()

    async def get(self, team, query=b"", *headers):
        async def send(message):
            if "status" in message:
                self.answered.append((team, message["status"]))
            elif not message.get("body"):
                await self.drained.wait()

        scope = {"type": "http", "path": "/", "query_string": query, "headers": [(b"team", team.encode()), *headers]}
        await self.app(scope, None, send)


async def test_answers_that_a_team_does_not_read_are_few_and_hold_up_no_other_team():
    clients = SlowClients()
    answers = asyncio.gather(*map(clients.get, "a" * 10 + "b"))
    await asyncio.sleep(0.05)
    assert clients.answered == [(team, 200) for team in "aaaab"]
    clients.drained.set()
    await answers
    assert len(clients.answered) == 11


@pytest.mark.parametrize(
    ("sent", "size"), [((b"a" * 2**20,), 2**21), ((b"", (b"content-length", b"1000000")), 2**18)], ids=["head", "body"]
)
async def test_the_requests_that_wait_behind_them_count_against_the_team(sent, size):
    clients = SlowClients()
    answers = asyncio.gather(*(clients.get(team, *sent) for team in "a" * 600 + "b"))
    await asyncio.sleep(0.05)
    clients.drained.set()
    await answers
    assert 4 < clients.answered.count(("a", 200)) < BASE_BYTES / size
    assert {("a", 429), ("b", 200)} < set(clients.answered)
