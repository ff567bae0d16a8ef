import asyncio
from types import SimpleNamespace

from starlette.responses import Response

from cairn_router.api.read_limits import ReadLimits
from cairn_router.scheduling.shedding import LoadShedder
from cairn_store.catalog import TeamEntry


async def test_answers_that_a_team_does_not_read_are_few_and_hold_up_no_other_team():
    auth = SimpleNamespace(admit=lambda headers, _: TeamEntry(headers["team"]))
    app, written, drained = ReadLimits(Response(b"records"), auth, None, LoadShedder()), [], asyncio.Event()

    async def get(team):
        async def send(message):
            if message.get("body"):
                written.append(team)
            elif message["type"] == "http.response.body":
                await drained.wait()

        await app({"type": "http", "headers": [(b"team", team.encode())]}, None, send)

    answers = asyncio.gather(*map(get, "a" * 10 + "b"))
    await asyncio.sleep(0.05)
    assert written == [*"aaaab"]
    drained.set()
    await answers
    assert len(written) == 11
