import hashlib
import json
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cairn_engines import sse
from cairn_engines.client import ServerError
from cairn_engines.tokens import Tokens, split_tokens
from cairn_engines.vllm.stream import Stream
from cairn_prompt.prefixes import Prefix

ids = st.lists(st.sampled_from([0, 1, 11, 111, 2**31 - 1]), max_size=8)
commas = st.sampled_from([",", ", "])


def written(values, comma=","):
    return Tokens(json.dumps(values, separators=(comma, ":")).encode())


@given(ids, commas, st.integers(1, 9))
def test_tokens_are_counted_and_cut_as_their_list_is(values, comma, count):
    tokens = written(values, comma)
    assert (list(tokens.ids), len(tokens)) == (values, len(values))
    cut = tokens.first(count)
    assert (json.loads(bytes(cut.json)), len(cut)) == (values[:count], len(values[:count]))


@pytest.mark.parametrize("count", [*range(8190, 8196), 100_000])
def test_no_id_is_lost_between_the_pieces_of_a_long_prompt(count):
    for values in ([7] * count, list(range(count))):
        assert list(written(values).ids) == values


@given(ids, ids, commas, commas)
def test_tokens_are_compared_as_their_lists_are(one, other, comma, other_comma):
    assert written(one, comma).same_as(written(other, other_comma)) == (one == other)
    assert written(one, comma).shared_with(written(other, comma)) == len(os.path.commonprefix([one, other]))  # noqa: RUF071


def test_a_prefix_is_named_by_its_ids_as_signed_words_as_in_stored_records():
    stored = hashlib.sha256(struct.pack("3i", 5, 70_000, -3)).hexdigest()[:24]
    assert Prefix.of([5, 70_000, 2**32 - 3]) == Prefix(3, stored)


def test_the_echo_is_not_found_in_a_text_or_under_a_longer_name():
    reply = {"text": '"token_ids":[9]', "prompt_token_ids": [8], "token_ids": [1, 2]}
    tokens, rest = split_tokens(json.dumps(reply).encode(), b"token_ids")
    assert (list(tokens.ids), json.loads(rest)) == ([1, 2], reply | {"token_ids": None})
    assert split_tokens(b'{"prompt_token_ids":null}') == (None, b'{"prompt_token_ids":null}')


class Answer:
    def __init__(self, *chunks):
        self._chunks = chunks

    async def blocks(self, _):
        yield sse.events([json.dumps(chunk).encode() for chunk in self._chunks])


@pytest.mark.parametrize("begun", [True, False])
@pytest.mark.parametrize("shown", [True, False])
async def test_a_stream_has_the_echo_only_for_a_client_that_asked(begun, shown):
    stream = Stream(Answer({"prompt_token_ids": [1, 2]}, {"id": 2}, {"id": 3}), shows_token_ids=shown)
    if begun:
        assert list((await stream.begin()).ids) == [1, 2]
    chunks = [json.loads(payload) async for payload in stream.events()]
    assert chunks == [{"prompt_token_ids": [1, 2] if shown else None}, {"id": 2}, {"id": 3}]


@pytest.mark.parametrize("rest", [[], [{"error": {"message": "the transfer failed"}}]])
async def test_a_stream_that_fails_after_its_echo_has_not_begun(rest):
    with pytest.raises(ServerError):
        await Stream(Answer({"prompt_token_ids": [1]}, *rest), shows_token_ids=False).begin()
