"""A body that is read from where its last one ended equals one that is read whole."""

import json
import random

import pytest

from cairn_router.body import MOST_MESSAGES, check_body, decode_body
from cairn_router.errors import ApiError
from cairn_router.resent import read_chat
from tests.rigs.messages import answer, call, result, system, user

OPENING = [system('Say "messages": [] and }.\n' * 800), user("Hi")]
IMAGE = {"type": "image_url", "image_url": {"url": "http://example.test/a.png"}}


class Reader(dict):
    def read(self, raw, team="red"):
        body, wording = read_chat(raw, team, self.get)
        if wording:
            self[wording.key] = wording
        return body


def spelled(messages, before=(), after=(), **style):
    return json.dumps({"model": "m", **dict(before), "messages": messages, **dict(after)}, **style).encode()


def outcome(read, raw):
    try:
        return json.dumps(read(raw))
    except ApiError as error:
        return error.status, error.message


def whole(raw):
    return check_body(decode_body(raw), chat=True)


def test_a_growing_conversation_reads_as_it_would_whole_however_it_is_spelled():
    shared = 0
    for seed in range(60):
        chance, reader, messages, last = random.Random(seed), Reader(), OPENING, None
        style = chance.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
        before = chance.choice([{}, {"id_slot": 1, "z": [1]}, {"metadata": {"messages": OPENING}}])
        for step in range(10):
            after = chance.choice([{}, {"seed": step}, {"cache_salt": "x", "echo": {"messages": messages}}])
            raw = spelled(messages, before, after, **style)
            body = reader.read(raw)
            assert json.dumps(body) == json.dumps(whole(raw)), (seed, step)
            shared, last = shared + (body["messages"][0] is last), body["messages"][0]
            text = chance.choice(["é😀", "]}", "a" * chance.randrange(9000), "half \ud83d"])
            messages = [*messages, *chance.choice([[], [answer(text), user(text)], [call(step), result(step)]])]
            if chance.random() < 0.1:
                messages = [messages[0], user(f"Edited {step}"), *messages[2:-1]]
    assert shared > 150


@pytest.mark.parametrize(
    "ending",
    [
        b", 1]}",
        b",]}",
        b"]",
        b'], "stream": "yes"}',
        b'], "messages": []}',
        b'], "messages": [{"role": "user", "content": "Instead"}]}',
        b', {"role": "user", "content": [%b]}]}' % json.dumps(IMAGE).encode(),
        b', {"role": "user", "x": %b}]}' % (b"[" * 126 + b"]" * 126),
        b', {"role": "user"}' * (MOST_MESSAGES - 1) + b"]}",
    ],
    ids=lambda ending: ending[:40].decode(),
)
def test_a_bad_or_odd_ending_gets_the_same_answer_as_in_a_new_body(ending):
    reader, raw = Reader(), spelled(OPENING)
    reader.read(raw)
    assert outcome(reader.read, raw[:-2] + ending) == outcome(whole, raw[:-2] + ending)


def test_teams_share_nothing():
    reader, raw = Reader(), spelled(OPENING)
    first, again, other = (reader.read(raw, team)["messages"][0] for team in ("red", "red", "blue"))
    assert (again is first, other is first) == (True, False)
