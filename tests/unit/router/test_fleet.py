import asyncio
import time

import pytest

from cairn_engines.client import ServerError
from cairn_engines.wire import CHAT_PATH, Status
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_router.fleet.templates import TemplateProbe, Templates
from cairn_router.fleet.worker import Worker
from cairn_router.protocol.errors import ApiError
from cairn_router.scheduling.body_budget import BASE_BYTES, BodyBudget
from cairn_router.scheduling.shortlist import Shortlists
from cairn_router.scheduling.standby import Standby
from cairn_store.catalog import ADMIN, Catalog, Deployment, TeamEntry, WorkerEntry


async def test_a_turn_waits_for_a_worker_whose_template_is_being_probed(monkeypatch):
    probed = asyncio.Event()

    class Engine:
        renderer = None

        async def status(self):
            return Status("m")

    async def learn(*_):
        await probed.wait()
        return TemplateProbe()

    monkeypatch.setattr(Fleet, "_connect", lambda *_: Engine())
    monkeypatch.setattr(Templates, "learn", learn)
    deployment, fleet = Deployment("m", (WorkerEntry("a", "http://a", "decode", "r", "cairn"),), ""), Fleet(None, None)
    fleet.adopt(Catalog((deployment,)))
    pool = asyncio.create_task(fleet.home_pool(deployment, None))
    await asyncio.sleep(0.1)
    assert not pool.done()
    probed.set()
    assert [worker.name for worker in await pool] == ["a"]
    fleet.worker("a").mark_down(TimeoutError())
    assert await fleet.home_pool(deployment, None) == []
    fleet.close()


@pytest.mark.parametrize("wild", [{"slots": 10**400}, {"cache_tokens": -1}, {"boot": "a" * 10**6}])
async def test_a_worker_that_reports_what_cannot_be_gets_no_work(monkeypatch, wild):
    class Engine:
        renderer = None

        async def status(self):
            return Status("m", **wild)

    monkeypatch.setattr(Fleet, "_connect", lambda *_: Engine())
    deployment, fleet = Deployment("m", (WorkerEntry("a", "http://a", "decode", "r", "cairn"),), ""), Fleet(None, None)
    fleet.adopt(Catalog((deployment,)))
    assert await fleet.home_pool(deployment, None) == []
    assert fleet.worker("a").status == Status("")
    fleet.close()


async def test_another_models_entry_at_the_same_address_is_no_peer():
    def model(name, *ports):
        entries = (WorkerEntry(f"{name}/{port}", f"http://127.0.0.1:{port}", "decode", "r", "vllm") for port in ports)
        return Deployment(name, tuple(entries), token=name)

    fleet = Fleet(None, None)
    fleet.adopt(Catalog((model("a", 1, 2), model("stale", 2))))
    fleet.close()
    assert fleet.worker("a/1").engine._peers["http://127.0.0.1:2"] is fleet.worker("a/2").engine


async def test_a_worker_of_an_unknown_engine_costs_no_other_its_place(caplog):
    entries = tuple(WorkerEntry(kind, "http://127.0.0.1:1", "decode", "r", kind) for kind in ("to-come", "openai"))
    fleet = Fleet(None, None)
    fleet.adopt(Catalog((Deployment("m", entries, ""),)))
    fleet.close()
    assert [worker.name for worker in fleet.workers] == ["openai"]
    assert "does not know 'to-come'" in caplog.text


async def test_a_record_of_the_first_release_finds_its_pod_in_its_models_namespace_alone():
    prod, staging = (
        Deployment(name, (WorkerEntry(f"{name}/{pod}", "http://127.0.0.1:1", "decode", "r", "openai"),), "")
        for name, pod in (("prod", "a"), ("staging", "b"))
    )
    fleet = Fleet(None, None)
    fleet.adopt(Catalog((prod, staging)))
    fleet.close()
    assert (fleet.recorded("a", prod).name, fleet.recorded("b", prod)) == ("prod/a", None)


async def test_a_worker_that_never_ends_its_probe_keeps_a_router_unready_only_for_a_while(monkeypatch):
    monkeypatch.setattr(Worker, "watch", lambda *_: asyncio.Event().wait())
    fleet = Fleet(None, None)
    fleet.adopt(Catalog((Deployment("m", (WorkerEntry("a", "http://a", "decode", "r", "openai"),), ""),)))
    assert fleet.not_settled()
    monkeypatch.setattr("cairn_router.fleet.fleet._MAX_SETTLING_S", -1)
    assert fleet.not_settled() is None
    fleet.close()


def test_a_team_is_refused_alone_and_only_while_it_holds_too_much():
    budget, team = BodyBudget(Fleet(None, None)), TeamEntry("a")
    with budget.request_of(team) as held:
        with pytest.raises(ApiError, match="under way"):
            held.reserve(BASE_BYTES)
        held.reserve(0)
        held.add(BASE_BYTES)
        with pytest.raises(ApiError, match="under way"):
            held.reserve(0)
        with budget.request_of(TeamEntry("b")) as other:
            other.reserve(BASE_BYTES // 2)
    held.add(BASE_BYTES)
    with budget.request_of(team) as held:
        held.reserve(BASE_BYTES // 2)


async def test_a_turn_from_an_old_catalog_gets_no_worker_that_now_serves_another_model():
    entries = (WorkerEntry("w", "http://127.0.0.1:1", "decode", "r", "openai"),)
    old, fleet, found = Deployment("m", entries, ""), Fleet(None, None), []
    for new in (Deployment("renamed", entries, "", aliases=("m",)), Deployment("other", entries, "")):
        fleet.adopt(Catalog((new,)))
        found.append(len(fleet.members(old, "home", None)))
    fleet.close()
    assert found == [1, 0]


@pytest.mark.parametrize("anonymous", [False, True])
async def test_what_may_be_another_process_gets_no_work_until_an_operator_vouches_for_it(monkeypatch, anonymous):
    class Engine:
        renderer, boot = None, "first"

        async def status(self):
            return Status("m", boot=self.boot, anonymous=anonymous)

    async def learn(*_):
        return TemplateProbe()

    async def is_ready():
        await asyncio.sleep(0.05)
        return fleet.worker("a").ready

    monkeypatch.setattr(Fleet, "_connect", lambda *_: Engine())
    monkeypatch.setattr(Templates, "learn", learn)
    monkeypatch.setattr("cairn_router.fleet.worker._PROBE_S", {True: 0, False: 0})
    fleet = Fleet(None, None)
    fleet.adopt(Catalog((Deployment("m", (WorkerEntry("a", "http://a", "decode", "r", "cairn"),), ""),)))
    assert await is_ready()
    fleet.is_stale = True
    assert await is_ready()
    fleet.worker("a").mark_down(TimeoutError())
    assert await is_ready() != anonymous
    Engine.boot = "second"
    assert not await is_ready()
    assert "no operator" in fleet.worker("a").note
    with pytest.raises(ServerError, match="no operator"):  # As for a request that was placed on it earlier.
        fleet.worker("a").check_vouched()
    fleet.is_stale, fleet.stale_models = False, ["m"]
    assert not await is_ready()
    fleet.stale_models = ["another"]
    assert await is_ready()
    fleet.close()


async def test_a_turn_that_waits_does_not_follow_its_models_name_to_another_namespace():
    def owned_by(namespace):
        entry = WorkerEntry(f"{namespace}/pod", "http://127.0.0.1:1", "decode", "r", "cairn")
        return Deployment("m", (entry,), namespace, max_wait_for_worker_s=5)

    fleet, old, new = Fleet(None, None), owned_by("a"), owned_by("b")
    fleet.adopt(Catalog((new,)))
    fleet.close()
    fleet.worker("b/pod").ready = True
    shortlists = Shortlists(fleet)
    assert [shortlists.of(one, "home", None).offers_any for one in (new, old)] == [True, False]
    turn = Turn.read("id", CHAT_PATH, {}, {"messages": [{"role": "user", "content": "Hello."}]}, ADMIN, old)
    with pytest.raises(ApiError, match="has passed to another deployment"):
        await Standby(fleet).wait(turn, time.monotonic())


async def test_a_worker_is_as_fast_as_its_pool_until_its_own_speed_is_known():
    def model(name, *workers):
        entries = (WorkerEntry(one, "http://127.0.0.1:1", "decode", revision, "openai") for one, revision in workers)
        return Deployment(name, tuple(entries), "")

    def speed(name):
        return fleet.worker(name).load.prefill_tokens_per_s

    fleet = Fleet(None, None)
    fleet.adopt(Catalog((model("m", ("old", "1"), ("idle", "1")),)))
    guess = speed("idle").value
    speed("old").observe(5000, 50)
    fleet.adopt(Catalog((model("m", ("idle", "1"), ("new", "1"), ("next", "2")), model("n", ("other", "1")))))
    fleet.close()
    assert speed("idle").value == speed("new").value == pytest.approx(100, rel=0.02)
    assert speed("next").value == speed("other").value == guess
    speed("new").observe(500, 50)
    speed("idle").observe(5000, 5)
    assert (speed("new").value, speed("idle").value) == (10, 1000)
