"""Jobs that wait for a worker which never becomes idle. A real worker cannot be made to vanish with a queue."""

import asyncio
from types import SimpleNamespace as Stub
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from cairn_engines.client import ServerError
from cairn_engines.pending_calls import PendingCalls
from cairn_engines.wire import PrefillResult
from cairn_prompt.fingerprint import Fingerprint
from cairn_prompt.scope import CacheScope
from cairn_router.background import prefill_ahead as ahead
from cairn_router.background.prefill_ahead import PrefillAhead
from cairn_router.conversation.recent import CompletedTurn
from cairn_store.conversations import Conversation


def worker(*, busy):
    engine = Stub(renderer=object(), prefill_ahead=AsyncMock(return_value=PrefillResult()))
    parts = {"engine": engine, "entry": Stub(state="ready"), "health": Stub(pending=PendingCalls())}
    status = Stub(keeps_replies=True, cache_tokens=None)
    return Stub(name="decode-0", listed=True, ready=True, busy=busy, status=status, **parts)


def finished(conversation, on):
    deployment = Stub(prefill_ahead=True, model="m", ttl_s=60)
    turn = Stub(id="r", path="", deployment=deployment, last_role="user", scope=CacheScope("t", "m"), lora=None)
    return CompletedTurn(turn, None, {}, Conversation(conversation, "w", "tip", attended=True), on, one_off=False)


@pytest.fixture
def jobs():
    return PrefillAhead(Mock(offer_prefill=lambda *_: (None, None)), AsyncMock(), AsyncMock(), AsyncMock())


async def all_ended():
    async with asyncio.timeout(5):
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


@pytest.mark.parametrize("lost", ["listed", "ready"])
async def test_a_worker_that_was_lost_while_busy_holds_up_no_job_of_its_namesake(jobs, lost):
    old, new = worker(busy=True), worker(busy=False)
    jobs.schedule(finished("a", old))
    await asyncio.sleep(0.01)
    setattr(old, lost, False)
    jobs.schedule(finished("b", new))
    await all_ended()
    assert [one.engine.prefill_ahead.await_count for one in (old, new)] == [0, 1]


async def test_a_job_is_dropped_once_its_conversation_is_no_longer_live(jobs, monkeypatch):
    monkeypatch.setattr(ahead, "LIVE_S", 0.01)
    jobs.schedule(finished("a", busy := worker(busy=True)))
    await all_ended()
    busy.engine.prefill_ahead.assert_not_awaited()


async def test_a_move_is_told_that_its_job_failed(jobs):
    target = worker(busy=False)
    target.engine.prefill_ahead.side_effect = ServerError(500, "No.")
    with pytest.raises(ServerError):
        await jobs.run_now(finished("a", target))


@pytest.mark.parametrize(
    ("attended", "thoughts", "keeps_replies", "starts_at_once"),
    [(False, {}, True, False), (True, {}, True, True), (False, {1: "t"}, True, True), (False, {}, False, True)],
    ids=["an agent with no tools", "a person", "reasoning that may be dropped", "an engine that keeps no reply"],
)
async def test_a_quick_step_finds_no_job_in_its_way_that_it_does_not_need(
    jobs, monkeypatch, attended, thoughts, keeps_replies, starts_at_once
):
    monkeypatch.setattr(ahead, "_TOOL_GRACE_S", 60)
    (idle := worker(busy=False)).status.keeps_replies = keeps_replies
    record = Conversation("a", "w", "tip", attended=attended, seen=Fingerprint("", (), (), (), thoughts))
    jobs.schedule(replace(finished("a", idle), conversation=record))
    await asyncio.sleep(0.05)
    jobs.withdraw("a")
    assert idle.engine.prefill_ahead.called == starts_at_once


def in_loop(conversation, on, *, attended=True):
    on.status = Stub(keeps_replies=False, cache_tokens=10_000)
    completed = finished(conversation, on)
    completed.turn.last_role = "tool"
    record = Conversation(conversation, "w", "tip", attended=attended)
    return replace(completed, reply={"tool_calls": [{}]}, conversation=record)


def jobs_after_loop(on):
    return [call.args[0].after_loop for call in on.engine.prefill_ahead.await_args_list]


@pytest.mark.parametrize(("attended", "expected"), [(True, [False, True]), (False, [False])])
async def test_only_a_loop_that_a_person_attends_is_computed_for_their_turn(jobs, attended, expected):
    jobs.schedule(in_loop("a", idle := worker(busy=False), attended=attended))
    await all_ended()
    assert jobs_after_loop(idle) == expected


async def test_a_loop_is_not_computed_twice_in_a_cache_that_holds_it_only_once(jobs):
    jobs._admission.has_spare_room.side_effect = lambda *_, copies=1, **__: copies == 1
    jobs.schedule(in_loop("a", idle := worker(busy=False)))
    await all_ended()
    assert jobs_after_loop(idle) == [False]


async def test_a_move_evicts_no_conversation_of_its_new_worker(jobs):
    jobs._admission.has_spare_room.return_value = False
    await jobs.run_now(finished("a", full := worker(busy=False)))
    full.engine.prefill_ahead.assert_not_awaited()


async def test_a_tools_result_stops_the_job_that_it_has_no_use_for(jobs):
    started, idle = asyncio.Event(), worker(busy=False)

    async def compute(request, _):
        if request.after_loop:
            started.set()
            await asyncio.Future()
        return PrefillResult()

    idle.engine.prefill_ahead.side_effect = compute
    jobs.schedule(in_loop("a", idle))
    await started.wait()
    [job] = jobs._jobs
    jobs.withdraw("a")
    await asyncio.wait([job], timeout=5)
    assert job.cancelled()


async def test_a_job_that_its_worker_never_answers_is_given_up(jobs, monkeypatch):
    async def never(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(ahead, "LIVE_S", 0.1)
    (idle := worker(busy=False)).engine.prefill_ahead.side_effect = never
    jobs.schedule(finished("a", idle))
    await all_ended()
    idle.engine.prefill_ahead.assert_awaited_once()
