"""What a router keeps of each conversation's last turn, which is bounded."""

import asyncio
import random
import tracemalloc
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from cairn_engines.wire import CHAT_PATH, COMPLETIONS_PATH, LIVE_S
from cairn_prompt.bounded_json import memory_bytes
from cairn_prompt.policy import Policy, Rules
from cairn_prompt.restoration import StoredReply
from cairn_router.background.drain import Drain
from cairn_router.background.prefill_ahead import PrefillAhead
from cairn_router.conversation import recent as recent_module
from cairn_router.conversation.editor import HistoryEditor, Prepared
from cairn_router.conversation.matching import match_turn
from cairn_router.conversation.recent import CompletedTurn, RecentTurns
from cairn_router.conversation.turn import Turn
from cairn_router.fleet.fleet import Fleet
from cairn_store.catalog import ADMIN, Catalog, Deployment, TeamEntry, WorkerEntry
from cairn_store.conversations import Conversation
from tests.rigs.messages import answer, user


def turn_of(messages, team=ADMIN, model="m"):
    return Turn.read("id", CHAT_PATH, {}, {"model": model, "messages": messages}, team, Deployment(model, (), ""))


def finished(name, turn, worker=None, **record):
    return CompletedTurn(turn, Prepared({}), answer("Yes."), Conversation(name, "w", "tip", **record), worker, False)


def history(name, turns=5, size=10):
    return [user(name), *(one for n in range(turns) for one in (answer(f"{name} {n}"), user(f"{n} " + "a" * size)))]


def names(recent):
    return [done.conversation.id for done in recent.live()]


def test_a_conversation_is_kept_while_it_is_live_unless_no_next_turn_is_expected(monkeypatch):
    recent, clock = RecentTurns([].append), SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(recent_module, "time", clock)
    for now, name in enumerate("aba"):  # noqa: B007
        recent.keep(finished(name, turn_of(history(name))))
    recent.keep(finished("one-off", turn_of([user()]), ahead_skipped=True))
    assert names(recent) == ["a", "b"]
    now = LIVE_S + 1.5
    assert (names(recent), "b" in recent) == (["a"], False)


@pytest.mark.parametrize("seed", range(5))
def test_memory_stays_within_its_bound_and_all_the_room_comes_back(seed):
    chance, recent = random.Random(seed), RecentTurns([].append, max_bytes := 300_000)
    for _ in range(100):
        name = chance.choice("abcdefgh")
        recent.keep(finished(name, turn_of(history(name, chance.randint(1, 9), chance.choice((10, 9000))))))
        assert sum(memory_bytes(done.turn.body) for done in recent.live()) <= max_bytes
        assert names(recent)[:1] == [name]
    for name in "abcdefgh":
        recent.forget(name)
    assert recent._team_bytes.total() == 0


def test_a_turn_too_large_to_keep_pushes_out_no_other():
    recent = RecentTurns([].append, 300_000)
    for name, size in (("a", 10), ("b", 10), ("b", 100_000)):
        recent.keep(finished(name, turn_of(history(name, size=size))))
    assert names(recent) == ["a"]


async def test_a_move_does_not_wait_behind_a_job_that_is_put_off(monkeypatch):
    prefilled = []

    async def prefill(_, done):
        prefilled.append(done.conversation.id)

    monkeypatch.setattr(PrefillAhead, "_prefill", prefill)
    ahead, worker = (
        PrefillAhead(None, None, None, None),
        SimpleNamespace(name="w", busy=True, listed=True, ready=True, engine=SimpleNamespace(renderer=object())),
    )
    ahead.schedule(finished("put off", turn_of(history("a")), worker=worker))
    await asyncio.sleep(0.01)
    async with asyncio.timeout(10):
        await ahead.run_now(finished("moving", turn_of(history("b")), worker=worker))
    ahead.close()
    assert prefilled == ["moving"]


async def test_a_flood_loses_its_own_turns_and_their_waiting_jobs_and_no_other_teams():
    ahead = PrefillAhead(None, None, None, None)
    recent = RecentTurns(ahead.withdraw, 300_000)
    worker = Mock(busy=True, listed=True, ready=True)
    for number, team in enumerate(["quiet", *["loud"] * 50]):
        completed = finished(f"{team} {number}", turn_of(history("a", size=9000), TeamEntry(team)), worker)
        assert recent.keep(completed)
        ahead.schedule(completed)
    await asyncio.sleep(0.01)
    assert ("quiet 0" in recent, len(ahead._jobs)) == (True, len(names(recent)))
    assert len(names(recent)) < 5
    ahead.close()


def test_a_field_that_the_engine_never_gets_is_counted_too():
    turn = turn_of(history("a")).with_fields(enable_thinking="a" * 400_000)
    assert not RecentTurns([].append, 300_000).keep(finished("a", turn))


def test_a_raw_prompts_digests_are_counted():
    tracemalloc.start()
    turn = Turn.read("id", COMPLETIONS_PATH, {}, {"prompt": "a" * 2**20}, ADMIN, Deployment("m", (), ""))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**20 < held <= turn.memory_bytes


async def is_kept(messages, stored=None, **fields):
    async def find(team, chain, wanted, ttl_s):
        return [stored] * len(wanted)

    turn = turn_of(messages).with_fields(**fields)
    worker = SimpleNamespace(entry=SimpleNamespace(model="m"), policy=lambda deployment: Policy(deployment.rules, None))
    prepared = await HistoryEditor(SimpleNamespace(find=find)).prepare(turn, match_turn(turn, None), worker)
    return bool(RecentTurns([].append, 300_000).keep(replace(finished("a", turn), prepared=prepared)))


async def test_a_message_from_redis_is_counted_though_the_client_sent_one_like_it():
    stored = StoredReply.of(answer("a 0") | {"reasoning": "a" * 400_000})
    assert [await is_kept(history("a", turns=1), one) for one in (None, stored)] == [True, False]


async def test_text_that_is_joined_is_counted_as_what_it_then_takes():
    def opening(last):
        return [{"role": "system", "content": text} for text in ("a" * 100_000, last)] + [user()]

    assert [await is_kept(opening(last)) for last in ("b", "\N{GRINNING FACE}")] == [True, False]


async def test_the_digests_of_tools_are_counted():
    assert [await is_kept(history("a"), tools=[{}] * count) for count in (1500, 3000)] == [True, False]


def test_a_turn_counts_what_it_keeps_of_its_catalog_and_keeps_no_list_of_workers():
    def kept(**kwargs):
        workers = (WorkerEntry("w", "url", "decode", "r", "cairn"),)
        deployment = Deployment("m", workers, "", rules=Rules(template_kwargs=kwargs))
        turn = Turn.read("id", CHAT_PATH, {}, {"messages": history("a")}, ADMIN, deployment)
        return RecentTurns([].append, 300_000).keep(finished("a", turn))

    assert (kept().turn.deployment.workers, kept(many=[{}] * 16_000)) == ((), None)


def fleet_of(worker, models, token=""):
    fleet = Fleet(None, None)
    fleet.adopt(Catalog(tuple(Deployment(model, (), token) for model in models)))
    fleet.pool = lambda *_: [worker]
    return fleet


async def test_a_model_whose_moves_never_end_holds_up_no_other_models_drain(monkeypatch):
    recent, started = RecentTurns([].append), []
    worker = SimpleNamespace(entry=SimpleNamespace(state="draining", revision=""))
    for name in ["quick", *(f"slow {number}" for number in range(9))]:
        recent.keep(finished(name, turn_of(history(name), model=name.split()[0]), worker))

    async def move(_, completed):
        started.append(completed.turn.deployment.model)
        await asyncio.Event().wait()

    monkeypatch.setattr(Drain, "_move", move)
    fleet = fleet_of(worker, ["slow", "quick"])
    draining = asyncio.create_task(Drain(fleet, recent, None, None, None).run())
    await asyncio.sleep(0.01)
    draining.cancel()
    assert started == ["slow"] * 4 + ["quick"]


@pytest.mark.parametrize(("token", "moves"), [("", True), ("another owner's", False)])
def test_a_conversation_moves_only_within_the_deployment_that_it_was_sent_to(token, moves):
    recent, worker = RecentTurns([].append), SimpleNamespace(entry=SimpleNamespace(state="draining", revision=""))
    recent.keep(finished("a", turn_of(history("a")), worker))
    fleet = fleet_of(worker, ["m"], token)
    assert bool(Drain(fleet, recent, None, None, None)._take_due(Counter())) == moves


def test_conversations_with_nowhere_to_go_are_weighed_once_for_all():
    recent, worker = RecentTurns([].append), SimpleNamespace(entry=SimpleNamespace(state="draining", revision=""))
    for name in "abc":
        recent.keep(finished(name, turn_of(history(name)), worker))
    fleet = fleet_of(worker, ["m"])
    fleet.pool = Mock(return_value=[])
    assert (Drain(fleet, recent, None, None, None)._take_due(Counter()), fleet.pool.call_count) == (None, 1)
