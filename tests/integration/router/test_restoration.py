"""Clients that do not send a reply back as they got it."""

import copy
import json

import pytest

from cairn_prompt.chain import chat_chain
from cairn_prompt.restoration import StoredReply
from cairn_prompt.scope import CacheScope
from cairn_store.connection import Connection
from cairn_store.replies import Replies, ReplyQuery
from tests.rigs.agent import Agent, Engines, sdk, words
from tests.rigs.facade import facade
from tests.rigs.services import cairn_route, cairn_up, manifest, redis_server

THOUGHT = "Let their which"


def drops(reply):
    del reply["reasoning_content"]


def renames(reply):
    reply["reasoning"] = reply.pop("reasoning_content").strip()


def inlines(reply):
    reply["content"] = f"<think>{reply.pop('reasoning_content')}</think>\n{reply['content']}"


def respells(reply):
    reply["content"] = reply["content"].strip() or None
    for call in reply.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=2)


def echoed(agent, habit):
    twin = copy.deepcopy(agent)
    for message in twin.messages:
        if message["role"] == "assistant":
            habit(message)
    return twin


def floors(url):
    """The tokens that a user's message and a tool's result add, as `cairn bench agent` measures them."""

    def tokens(*messages):
        opening = {"role": "user", "content": "?"}
        reply = sdk(url).chat.completions.create(model="scripted", messages=[opening, *messages], max_tokens=1)
        return reply.usage.prompt_tokens

    reply = {"role": "assistant", "content": ""}
    user, tool = {"role": "user", "content": words(40)}, {"role": "tool", "tool_call_id": "c", "content": words(100)}
    return {message["role"]: tokens(reply, message) - tokens() for message in (user, tool)}


@pytest.fixture(scope="module", params=["strip", pytest.param("preserve", marks=pytest.mark.slow)])
def with_policy(request):
    with cairn_up(manifest(reasoning={"history": request.param})) as up:
        yield up


def test_every_client_gets_a_faithful_ones_prompt_and_waits_no_longer(with_policy):
    agents = {habit: Agent(with_policy.url) for habit in (drops, renames, inlines, respells)}
    floor, ratios = floors(with_policy.url), []
    for role, call in [("user", True), ("tool", True), ("tool", False)] * 2 + [("user", False)]:
        if role == "user":
            Engines(with_policy).settled()
        for habit, agent in agents.items():
            called = {"tool_call_id": agent.messages[-1]["tool_calls"][0]["id"]} if role == "tool" else {}
            agent.messages.append({"role": role, "content": words(40 if role == "user" else 100), **called})
            client = echoed(agent, habit)
            assert client.rendered() == agent.rendered(), habit.__name__
            step = client.ask(call=call)
            agent.messages.append(client.messages[-1])
            if len(agent.messages) > 3:
                assert step.cause == "hit"
                ratios.append(step.waited / floor[role])
    print(f"waited / floor: at most {max(ratios):.2f}, in {len(ratios)} turns")
    assert max(ratios) <= 1.15


def test_any_openai_server_gets_the_reply_back_byte_for_byte(stock):
    with facade(stock[0]) as server, cairn_route([server.url]) as route:
        agent = Agent(route.url)
        agent.say(call=True)
        echoed(echoed(agent, drops), respells).give_result(max_tokens=1)
    assert server.bodies[-1]["messages"][2] == agent.messages[2]


def test_reasoning_that_the_client_sent_is_not_overwritten(endpoint):
    agent = Agent(endpoint.url)
    agent.say(call=True)
    agent.give_result(call=True)
    agent.messages.pop()
    agent.messages[2]["reasoning_content"] = "My own plan."
    assert ("My own plan." in agent.rendered(), THOUGHT in agent.rendered()) == (True, False)


def test_after_an_edit_a_call_is_restored_only_behind_the_same_message(endpoint):
    agent = Agent(endpoint.url)
    agent.say(call=True)
    for _ in range(3):
        agent.give_result(call=True)
    agent.messages.pop()
    client = echoed(agent, drops)
    assert client.rendered().count(THOUGHT) == 3
    client.messages[0]["content"] += " Today is Friday."
    assert client.rendered().count(THOUGHT) == 3
    client.messages[3]["content"] = "[pruned]"
    assert client.rendered().count(THOUGHT) == 2
    client.messages[6]["tool_calls"][0]["function"]["arguments"] = '{"path": "other"}'
    assert client.rendered().count(THOUGHT) == 1


def test_nothing_is_restored_once_two_replies_have_the_same_visible_text(endpoint):
    preserve = {"chat_template_kwargs": {"preserve_thinking": True}}
    agent = Agent(endpoint.url)
    agent.say(extra_body=preserve, max_tokens=10)
    twin = copy.deepcopy(agent)
    client = echoed(agent, drops)
    client.messages.append({"role": "user", "content": "Go on."})
    assert THOUGHT in client.rendered(**preserve)

    twin.messages.pop()
    twin.ask(extra_body=preserve, max_tokens=20)
    first, second = agent.messages[-1], twin.messages[-1]
    assert first["content"] == second["content"]
    assert first["reasoning_content"] != second["reasoning_content"]
    assert THOUGHT not in client.rendered(**preserve)


async def test_nothing_is_restored_across_teams():
    asked = {"messages": [{"role": "user", "content": "Hi"}]}
    call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
    reply = {"role": "assistant", "content": "", "reasoning": "A secret.", "tool_calls": [call]}
    with redis_server() as url:
        replies = Replies(connection := Connection(url))
        await replies.save("red", chat_chain(CacheScope("red", "m"), asked).after(reply), StoredReply.of(reply), 60)
        chains = {team: chat_chain(CacheScope(team, "m"), asked).after(reply) for team in ("red", "blue")}
        [ours], [theirs] = [
            await replies.find(team, chain, [ReplyQuery(1, True)], 60) for team, chain in chains.items()
        ]
        await connection.close()
    assert (ours.reasoning, theirs) == ({"reasoning": "A secret."}, None)


def dump(redis):
    read = {"string": redis.get, "hash": redis.hgetall, "zset": lambda key: redis.zrange(key, 0, -1)}
    return json.dumps({key: read[redis.type(key)](key) for key in redis.scan_iter()})


@pytest.mark.parametrize("restore", [False, True])
@pytest.mark.slow
def test_redis_holds_text_only_for_restoration_and_all_of_it_expires(restore):
    with cairn_up(manifest(decode={"replicas": 1}, reasoning={"restore": restore})) as up:
        agent = Agent(up.url, headers={"x-session-id": "my private session"})
        agent.say(call=True)
        agent.give_result()
        agent.say()
        Engines(up).settled()
        redis = up.redis()
        held = dump(redis)
        lasting = {key.split(":")[2] for key in redis.scan_iter() if redis.ttl(key) == -1}
        assert lasting == {"catalog", "share", "usage", "usage-month", "usage-expiry", "usage-restored"}
    of_replies = [THOUGHT, "notes", agent.messages[-1]["content"][:15]]
    of_the_client = ["private", *(agent.messages[index]["content"][:15] for index in (0, 1, 3, 5))]
    assert [text for text in of_replies + of_the_client if text in held] == (of_replies if restore else [])


@pytest.mark.slow
def test_earlier_reasoning_is_capped_in_large_steps_and_the_current_loop_never():
    reasoning = {"history": "preserve", "maxHistoryTokens": 900}
    with cairn_up(manifest(decode={"replicas": 1}, reasoning=reasoning)) as up:
        agent, kept = Agent(up.url), []
        for turn in range(8):
            step = agent.say()
            assert turn == 0 or (step.cause, step.waited < 70) == ("hit", True)
            asked = echoed(agent, drops)
            asked.messages.pop()
            kept.append(asked.rendered().count(THOUGHT))
            Engines(up).settled()
        # Each reply has 201 tokens of reasoning.
        assert kept == [0, 1, 2, 3, 4, 2, 3, 4]

        agent.say(call=True)
        for _ in range(6):
            agent.give_result(10, call=True)
        agent.messages.pop()
        assert agent.rendered().count(THOUGHT) == 2 + 6
