"""What whole conversations hold, from their text: recognition, admission and placement on a real Redis."""

import asyncio
import time
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cairn_bench.trace.cluster import Cluster
from cairn_bench.trace.router import SimulatedFleet
from cairn_bench.workload import READ_TOOL
from cairn_engines.wire import CHAT_PATH
from cairn_prompt.probe import Behaviour, Keeps, Template
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.gaps import Gaps
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_router.scheduling.admission import POLL_S, Admission
from cairn_router.scheduling.fair_queue import MAX_WAITING
from cairn_router.scheduling.room import used_tokens
from cairn_router.scheduling.scheduler import Scheduler
from cairn_store.catalog import TeamEntry
from cairn_store.conversations import Conversations
from cairn_store.holds import Holds
from tests.rigs.messages import answer

ANSWER = answer("Done.")


def message(role, name, tokens):
    return {"role": role, "content": name.ljust(4 * tokens, ".")}


def call(name):
    function = {"name": "read", "arguments": "{}"}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": name, "function": function}]}


def step(name, tokens):
    return [call(name), message("tool", name, tokens) | {"tool_call_id": name}]


AFTER_THE_FIRST_MESSAGE = pytest.mark.parametrize(
    "replies", [[], [ANSWER], [*step("example", 20), ANSWER]], ids=["document", "examples", "examples with a call"]
)


class Router:
    """Its clock stands still unless a test moves it."""

    def __init__(self, connection, workers=1, cache_tokens=10_000):
        self.now, self.running, self.tasks, self.placed = time.time(), {}, {}, Counter()
        self._holds, self._gaps, conversations = Holds(connection), Gaps(), Conversations(connection)
        cluster = Cluster(workers=workers, prefill_tokens_per_s=1, cache_tokens=cache_tokens)
        self._fleet = SimulatedFleet(cluster, connection, lambda: self.now)
        self.workers, self.worker = self._fleet.workers, self._fleet.workers[0]
        self._scheduler = Scheduler(self._fleet, conversations)
        self._tracker = ConversationTracker(conversations, lambda: self.now)
        self.admission = Admission(self._scheduler, self._holds, self._gaps, lambda: self.now)

    async def send(self, tools=(READ_TOOL,), team="a", headers=(), **histories):
        """At once. Returns when each runs or waits."""
        deployment, turns = self._fleet.deployments[0], []
        for name, messages in histories.items():
            body = {"messages": messages, "tools": list(tools)}
            turn = replace(Turn.read(name, CHAT_PATH, dict(headers), body, TeamEntry(team), deployment), time=self.now)
            turns.append((turn, self._gaps.note_arrival(turn, await self._tracker.recognise(turn))))
        for turn, match in turns:
            decided = asyncio.Event()
            self.tasks[turn.id] = asyncio.create_task(self._serve(turn, match, decided))
            async with asyncio.timeout(30):
                await decided.wait()

    async def _serve(self, turn, match, decided):
        def timer():
            return nullcontext(decided.set())

        async with self.admission.claim(turn, match, timer) as claim:
            with await self._scheduler.queue(turn, match, claim.workers, (), timer) as reservation:
                worker = (await self._scheduler.place(turn, match, reservation, (), claim.settle)).worker
                self.placed[worker] += 1
                self.running[turn.id] = asyncio.Future()
                decided.set()
                answers, usage = turn.answers([await self.running[turn.id]]), {"total_tokens": match.tokens}
            claim.keep(await self._tracker.record(turn, match, Prepared({}), worker, None, usage, answers))

    async def reply(self, name, reply):
        self.running.pop(name).set_result(reply)
        await self.tasks.pop(name)

    async def leave(self, name):
        self.tasks[name].cancel()
        await asyncio.wait([self.tasks.pop(name)])

    async def held(self):
        [holds] = await self._holds.exchange(self.now, [self.worker.name])
        return holds


@pytest.fixture
async def router(connection, request):
    await connection.redis.flushdb()
    yield (router := Router(connection, **getattr(request, "param", {})))
    for name in reversed(list(router.tasks)):
        await router.leave(name)


@pytest.mark.parametrize("task_tokens", [300, 1100])
@pytest.mark.parametrize("examples", [[], [message("user", "example", 5), ANSWER]], ids=["plain", "examples"])
async def test_a_person_passes_a_batch_however_its_tasks_open(router, task_tokens, examples):
    chat = [message("user", "question", 900)]
    await router.send(question=chat)
    await router.reply("question", ANSWER)
    await router.send(earlier=[message("system", "batch", 200), *examples, message("user", "earlier", task_tokens)])
    await router.reply("earlier", ANSWER)
    router.now += 30
    for name in "abcd":
        opening = [message("system", "batch", 200), *examples, message("user", name, task_tokens)]
        await router.send(**{name: opening})
        await router.reply(name, call(name))
        await router.send(**{name * 2: [*opening, *step(name, 2100 - task_tokens)]})
    await router.send(person=[*chat, ANSWER, message("user", "more", 100)])
    assert set(router.running) == {"aa", "bb", "cc", "dd", "person"}


async def test_turns_that_follow_one_reply_at_once_each_hold_what_they_add(router):
    history = [message("user", "root", 1500)]
    await router.send(root=history)
    await router.reply("root", ANSWER)
    await router.send(**{name: [*history, ANSWER, message("user", name, 3000)] for name in "abcd"})
    assert set(router.running) == {"a", "b"}
    assert used_tokens(await router.held()) == pytest.approx(7500, abs=100)
    for name in "dca":
        await router.leave(name)
    assert used_tokens(await router.held()) == pytest.approx(4500, abs=100)


async def test_nor_do_those_that_wait_take_the_hold_of_one_that_has_ended_for_their_own(router):
    history = [message("user", "root", 1500)]
    await router.send(root=history)
    await router.reply("root", ANSWER)
    await router.send(**{name: [*history, ANSWER, message("user", name, 3000)] for name in "abc"})
    router.now += 1
    await router.reply("a", call("a"))
    await asyncio.sleep(3 * POLL_S)
    assert set(router.running) == {"b"}
    assert used_tokens(await router.held()) == pytest.approx(7500, abs=100)


@pytest.mark.parametrize(
    "end", [[], [message("user", "question", 50)], step("read", 50)], ids=["task", "own document", "resumed"]
)
async def test_a_step_finds_its_own_hold_in_a_cache_that_others_have_overfilled(router, end):
    older, newer = ([message("user", name, 3500), *end] for name in ("older", "newer"))
    await router.send(older=older, newer=newer)
    for name in ("older", "newer"):
        router.now += 0.123456789
        await router.reply(name, call(name))
    await router.send(step=[*newer, *step("newer", 3000)])
    assert set(router.running) == {"step"}


async def test_branches_of_an_idle_conversation_count_its_history_once(router):
    history = [message("user", "root", 4000), ANSWER, message("user", "more", 20)]
    await router.send(root=history[:1])
    await router.reply("root", ANSWER)
    await router.send(more=history)
    await router.reply("more", ANSWER)
    await router.send(**{name: [*history[:2], message("user", name, 600)] for name in "abc"})
    assert used_tokens(await router.held()) == pytest.approx(5800, abs=100)


@pytest.mark.parametrize("shared_tokens", [50, 700, 3500])
@AFTER_THE_FIRST_MESSAGE
async def test_a_newcomer_with_the_same_start_takes_no_agents_room_and_passes_no_queue(router, shared_tokens, replies):
    examples = [message("system", "examples", 200), message("user", "example", shared_tokens), *replies]
    agent = [*examples, message("user", "agent", 4050 - shared_tokens)]
    await router.send(agent=agent, other=[message("user", "other", 3000)], waiting=[message("user", "waiting", 3000)])
    await router.reply("agent", call("agent"))
    await router.send(newcomer=[*examples, message("user", "newcomer", 1100)])
    await router.send(step=[*agent, *step("agent", 100)])
    assert set(router.running) == {"other", "step"}


@pytest.mark.parametrize("messages", [1, 2])
async def test_short_conversations_keep_their_long_system_prompt_with_one_hold(router, messages):
    openings = {name: [message("system", "long", 6000), *[message("user", name, 100)] * messages] for name in "abc"}
    await router.send(**openings)
    for name in openings:
        await router.reply(name, call(name))
    assert len(await router.held()) == 1
    await router.send(other=[message("user", "other", 5000)], step=[*openings["a"], *step("a", 100)])
    assert set(router.running) == {"step"}


async def test_the_short_hold_after_an_answer_does_not_replace_that_for_a_tool(router):
    for name, reply in {"agent": call("agent"), "question": ANSWER}.items():
        await router.send(**{name: [message("system", "long", 6000), message("user", name, 100)]})
        await router.reply(name, reply)
    router.now += 3
    assert len(await router.held()) == 1


def in_own_folder(name, shared_tokens):
    return [{"role": "system", "content": "." * 4 * shared_tokens + f"cwd: {name}"}, message("user", name, 1100)]


async def test_system_prompts_that_differ_at_the_end_count_their_start_once(router):
    await router.send(**{name: in_own_folder(name, 4200) for name in "abcd"})
    assert set(router.running) == set("abc")


async def test_an_image_in_a_system_prompt_does_not_make_the_text_after_it_pass_for_shared(router):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200_000}}
    for name in "abc":
        parts = [image, {"type": "text", "text": name * 16_000}]
        await router.send(**{name: [{"role": "system", "content": parts}, message("user", name, 1100)]})
    assert set(router.running) == {"a"}


@pytest.mark.parametrize(("tools_first", "running"), [(True, "abc"), (False, "a")])
async def test_tools_count_once_for_several_system_prompts_only_if_they_come_first(router, tools_first, running):
    plain = Behaviour((), Keeps(), ())
    template = Template(plain, plain, takes_later_system=True, tools_first=tools_first)
    router.worker.probe = SimpleNamespace(probed=SimpleNamespace(template=template))
    tools = [{"type": "function", "function": {"name": "read", "description": "." * 16_000}}]
    await router.send(tools, **{name: in_own_folder(name, 100) for name in "abcd"})
    assert set(router.running) == set(running)


async def test_the_room_that_is_wanted_counts_a_system_prompt_once(router):
    await router.send(**{name: [message("system", "long", 5000), message("user", name, 2000)] for name in "abcde"})
    assert router.admission.wanted_tokens("simulated") == pytest.approx(5000 + 4 * 2000, abs=200)


async def test_a_paused_step_goes_before_short_tasks_that_came_later(router):
    openings = {name: [message("system", "batch", 200), message("user", name, 900)] for name in ("old", *"abcdef")}
    await router.send(old=openings["old"])
    await router.reply("old", call("old"))
    await router.send(**{name: openings[name] for name in "abcde"})
    await router.send(step=[*openings["old"], *step("old", 4500)], later=openings["f"])
    assert set(router.running) == set("abcde")


async def test_a_backlog_of_jobs_leaves_a_person_a_place_in_the_queue(router):
    chats = {name: [message("user", name, 900)] for name in "ab"}
    for name, chat in chats.items():
        await router.send(**{name: chat})
        await router.reply(name, ANSWER)
    router.now += 30
    await router.send(first=[*chats["a"], ANSWER, message("user", "more", 3500)], job=[message("user", "job", 3000)])
    await router.send(**{str(number): [message("user", str(number), 3000)] for number in range(MAX_WAITING)})
    await router.send(second=[*chats["b"], ANSWER, message("user", "more", 2000)])
    await asyncio.sleep(3 * POLL_S)
    assert set(router.running) == {"first", "job"}
    assert not any(task.done() for task in router.tasks.values())


async def test_requests_that_are_all_system_prompt_count_as_conversations(router):
    await router.send(**{name: [message("user", name, 3500)] for name in "ab"})
    await router.send(**{name: [message("system", name, 3000)] for name in "cdef"})
    assert set(router.running) == set("abcd")


async def test_another_question_on_a_cached_document_passes_the_queue(router):
    document = message("user", "document", 3000)
    await router.send(first=[document, message("user", "first", 20)], other=[message("user", "other", 3000)])
    await router.send(waiting=[message("user", "waiting", 3000)])
    await router.reply("first", ANSWER)
    await router.send(second=[document, message("user", "second", 20)])
    assert set(router.running) == {"other", "second"}


async def test_running_questions_count_their_document_once(router):
    document = message("user", "document", 5000)
    await router.send(first=[document, message("user", "first", 1100)])
    await router.reply("first", ANSWER)
    router.now += 30
    await router.send(**{name: [document, message("user", name, 1100)] for name in "abc"})
    assert set(router.running) == set("ab")
    assert used_tokens(await router.held()) == pytest.approx(7200, abs=100)


@AFTER_THE_FIRST_MESSAGE
@pytest.mark.parametrize("router", [{"workers": 4, "cache_tokens": 1_000_000}], indirect=True)
async def test_agents_with_one_long_start_are_spread_and_are_not_people(router, replies):
    start = [message("user", "document", round(3 * router.worker.load.prefill_tokens_per_s.value)), *replies]
    await router.send(first=[*start, message("user", "first", 100)])
    await router.reply("first", ANSWER)
    router.now += 5
    await router.send(**{str(number): [*start, message("user", str(number), 100)] for number in range(23)})
    assert len(router.placed) == 4
    assert max(router.placed.values()) <= 8
    assert {hold.group for hold in await router.held()} == {"a"}


@pytest.mark.parametrize("router", [{"workers": 4, "cache_tokens": 1_000_000}], indirect=True)
async def test_a_batch_on_one_document_does_not_queue_there_beside_idle_workers(router):
    document = message("user", "document", round(6 * router.worker.load.prefill_tokens_per_s.value))
    await router.send((), first=[document, message("user", "first", 30)])
    await router.reply("first", ANSWER)
    for worker in router.workers:
        worker.concurrency.limit = 4
    await router.send((), **{str(number): [document, message("user", str(number), 30)] for number in range(12)})
    assert len(router.running) == 11


@AFTER_THE_FIRST_MESSAGE
@pytest.mark.parametrize("task_tokens", [100, 600])
async def test_a_common_start_counts_once_from_a_burst_through_its_steps(router, replies, task_tokens):
    agent, start = [message("user", "agent", 3000)], [message("user", "document", 2000), *replies]
    tasks = {name: [*start, message("user", name, task_tokens)] for name in "abcd"}
    await router.send(agent=agent, **tasks)
    for name in ("agent", *tasks):
        await router.reply(name, call(name))
    await router.send(step=[*agent, *step("agent", 100)])
    await router.send(**{name * 2: [*task, *step(name, 100)] for name, task in tasks.items()})
    assert set(router.running) == {"step", "aa", "bb", "cc", "dd"}
    assert used_tokens(await router.held()) == pytest.approx(5500 + 4 * task_tokens, abs=300)


@pytest.mark.parametrize("role", ["system", "user"])
async def test_a_team_whose_long_starts_all_differ_keeps_to_its_share(router, role):
    await router.send(**{name: [message("user", name, 1900)] for name in "xy"})
    await router.send(team="b", **{name: [message(role, name, 4100), message("user", "go", 50)] for name in "ab"})
    await router.reply("a", call("a"))
    await asyncio.sleep(3 * POLL_S)
    assert set(router.running) == {"x", "y"}


async def test_a_teams_only_agent_does_not_wait_for_its_idle_document(router):
    await router.send(**{name: [message("user", name, 1900)] for name in "xy"})
    for name in "ab":
        router.now += 3
        await router.send(team="b", **{name: [message("user", "document", 1100), message("user", name, 20)]})
        await router.reply(name, ANSWER)
    await router.send(team="b", agent=[message("user", "agent", 4300)])
    assert set(router.running) == {"x", "y", "agent"}


async def test_tasks_of_one_session_count_their_document_once(router):
    for name in "abcd":
        task = [message("user", "document", 3000), message("user", name, 600)]
        await router.send(headers={"x-session-id": "batch"}, **{name: task})
    assert set(router.running) == set("abcd")
