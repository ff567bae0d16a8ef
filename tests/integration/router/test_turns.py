"""Turn after turn through the router's tracker and editor, on real Redis, with replies that the test writes."""

import json
from types import SimpleNamespace
from uuid import uuid4

import pytest

from cairn_bench.workload import READ_TOOL
from cairn_engines.wire import CHAT_PATH, Status
from cairn_prompt.arguments import arguments_in, with_arguments
from cairn_prompt.jinja_template import JinjaTemplate
from cairn_prompt.policy import Policy, Rules
from cairn_router.conversation.cache_misses import diagnose
from cairn_router.conversation.editor import HistoryEditor
from cairn_router.conversation.matching import Relation
from cairn_router.conversation.tracker import ConversationTracker
from cairn_router.conversation.turn import Turn
from cairn_store.catalog import Deployment, TeamEntry
from cairn_store.connection import Connection
from cairn_store.conversations import Conversations
from cairn_store.replies import Replies
from tests.rigs.messages import answer, call, result, system, user
from tests.rigs.templates import vendor_templates

COLD = {"x-cairn-cold": "1"}


def with_parsed_arguments(chat):
    """As an engine gives them to its template."""

    def parsed(message):
        given = arguments_in(message)
        return with_arguments(message, [json.loads(one) if isinstance(one, str) else one for one in given])

    return chat | {"messages": list(map(parsed, chat["messages"]))}


@pytest.fixture
async def router(redis_url):
    connection, team = Connection(redis_url), uuid4().hex
    editor, tracker = (HistoryEditor(Replies(connection)), ConversationTracker(Conversations(connection)))

    async def with_template(name, history="auto"):
        jinja = JinjaTemplate(vendor_templates()[name])
        template = await jinja.probe()
        worker = SimpleNamespace(name="w", boot="", status=Status("m"), entry=SimpleNamespace(model="m"))
        worker.policy = lambda deployment: Policy(deployment.rules, template)

        async def ask(messages, reply=None, headers=None, restore=True):
            deployment = Deployment("m", (), "", rules=Rules(history, restore))
            body = {"messages": messages, "tools": [READ_TOOL]}
            turn = Turn.read(uuid4().hex, CHAT_PATH, headers or {}, body, TeamEntry(team), deployment)
            match = await tracker.recognise(turn)
            prepared = await editor.prepare(turn, match, worker)
            if reply:
                usage, answers = {"prompt_tokens": 900, "total_tokens": 1000}, turn.answers([reply])
                await tracker.record(turn, match, prepared, worker, None, usage, answers)
                await editor.remember(turn, answers)
            return SimpleNamespace(
                relation=match.relation,
                prompt=await jinja.render(with_parsed_arguments(prepared.request)),
                diagnosis=diagnose(turn, match, prepared, "same", renders=True),
                ahead=reply and (await editor.following(turn, prepared, reply, worker)).request["messages"],
                messages=prepared.request["messages"],
            )

        return ask

    yield with_template
    await connection.close()


def inlined(reply, thought):
    return reply | {"content": f"<think>{thought}</think>{reply['content']}"}


async def test_a_template_with_no_field_keeps_the_reasoning_that_a_client_inlined(router):
    ask = await router("olmo3_think")
    await ask([user()], call(1, "PLAN"))
    assert "PLAN" in (await ask([user(), inlined(call(1), "PLAN"), result(1)])).prompt


async def test_a_template_with_no_field_gets_inline_reasoning_back_only_in_the_current_loop(router):
    ask = await router("qwen3_coder")
    await ask([user()], inlined(call(1), "PLAN"))
    loop = [user(), call(1), result(1)]
    step = await ask(loop, inlined(answer("Yes"), "OLD"))
    assert "PLAN" in step.prompt
    following = await ask([*loop, answer("Yes"), user()])
    assert ("PLAN" in following.prompt, "OLD" in following.prompt) == (False, False)
    assert following.messages[:-1] == step.ahead


@pytest.mark.parametrize("history", ["strip", "preserve"])
async def test_an_answer_that_starts_with_the_tag_is_text_whether_or_not_its_reasoning_comes_back(router, history):
    ask, text = await router("qwen3_6", history), "<think> is the tag that opens reasoning."
    await ask([user()], answer(text, "WHY"))
    [prompt] = {(await ask([user(), answer(text, thought), user()])).prompt for thought in ("WHY", None)}
    assert (text in prompt, "WHY" in prompt) == (True, history == "preserve")


@pytest.mark.parametrize(
    ("replies", "restored"),
    [
        ([("WARM", None), ("COLD", COLD)], []),
        ([("COLD", COLD), ("WARM", None)], []),
        ([("COLD", COLD)], []),
        ([("WARM", None), ("WARM", COLD)], ["WARM"]),
        ([("WARM", COLD), ("WARM", None)], ["WARM"]),
    ],
)
async def test_a_cold_reply_is_not_restored_and_gets_no_other_replys_reasoning(router, replies, restored):
    ask = await router("qwen3_6", "preserve")
    for thought, headers in replies:
        await ask([user()], answer("Yes", thought), headers)
    prompt = (await ask([user(), answer("Yes"), user()])).prompt
    assert [thought for thought in ("WARM", "COLD") if thought in prompt] == restored


async def test_a_canned_greeting_or_a_message_to_go_on_with_is_no_history(router):
    ask, opening = await router("qwen3_6"), [system("Be brief."), answer("How can I help?"), user()]
    assert (await ask(opening, answer("Yes"))).diagnosis.cause == "first-turn"
    assert (await ask([*opening, answer("Yes"), user()], answer("No"))).diagnosis.cause == "hit"
    twin = await ask(opening)
    assert (twin.relation, twin.diagnosis.cause) == (Relation.NEW, "first-turn")
    assert (await ask([user("Other"), answer("Well,")])).diagnosis.cause == "first-turn"
    assert (await ask([user("Other"), answer("Well."), user()])).diagnosis.cause == "unknown"


async def test_reasoning_that_comes_back_is_an_edit_and_no_eviction(router):
    ask, messages = await router("qwen3_6", "preserve"), [user()]
    await ask(messages, answer("A1", "T1"))
    messages += [answer("A1"), user()]
    assert (await ask(messages, answer("A2"), restore=False)).diagnosis.detail == "dropped-by-client"
    diagnosis = (await ask([*messages, answer("A2"), user()])).diagnosis
    assert (diagnosis.given(0).cause, diagnosis.changed, diagnosis.given(1000).cause) == ("history-edited", 1, "hit")


@pytest.mark.parametrize(("texts", "changed"), [("xb", 0), ("ax", 1), ("abc", 2), ("a", 1)])
async def test_the_system_message_that_changed_is_named(router, texts, changed):
    ask = await router("qwen3")
    await ask([system("a"), system("b", "developer"), user()], call(1))
    diagnosis = (await ask([*map(system, texts), user(), call(1), result(1)])).diagnosis
    assert (diagnosis.cause, diagnosis.changed) == ("system-changed", changed)
