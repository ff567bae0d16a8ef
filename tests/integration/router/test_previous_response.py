"""`previous_response_id`, through the official SDK, on a real worker."""

import openai
import pytest
import requests

from cairn_bench.workload import READ_TOOL
from cairn_engines.wire import bearer
from tests.integration.router.test_restoration import dump
from tests.rigs.agent import FRAME, sdk, steering, words
from tests.rigs.services import cairn_up, key_of, manifest, team

TOOLS = [{"type": "function", **READ_TOOL["function"]}]


@pytest.fixture(scope="module")
def up():
    one = {"replicas": 1}
    models = manifest(decode=one), manifest("forgetful", decode=one, reasoning={"restore": False})
    with cairn_up(*models, *team("a", key_of("a")), *team("b", key_of("b"))) as running:
        yield running


def ask(up, given="Hi", *, by="a", call=False, stream=False, salt=None, **fields):
    api = sdk(up.url, key_of(by)).responses
    request = {"model": "scripted", "input": given, "extra_body": steering(call=call) | {"cache_salt": salt}} | fields
    return list(api.create(**request, stream=True))[-1].response if stream else api.create(**request)


def refusal(up, previous, given="Hi", **fields):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(up, given, previous_response_id=previous, **fields)
    return refused.value


def record(up, response):
    url = f"{up.url}/admin/requests/{response.id.replace('resp_', 'req_')}"
    return requests.get(url, headers=bearer(key_of("a"))).json()


def waited(response):
    return response.usage.input_tokens - response.usage.input_tokens_details.cached_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_is_the_history_that_a_client_would_resend_and_hits_the_cache(up, stream):
    settings = {"instructions": words(300), "tools": TOOLS, "stream": stream}
    task = [{"role": "user", "content": [{"type": "input_text", "text": words(200)}, {"type": "hologram"}]}]
    first = ask(up, task, call=True, **settings)
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": words(100)}]
    second = ask(up, result, previous_response_id=first.id, **settings)
    assert (first.store, first.previous_response_id, second.previous_response_id) == (True, None, first.id)
    assert 100 < waited(second) <= 100 + FRAME
    assert record(up, second)["conversation"] == record(up, first)["conversation"]

    question = words(40)
    chained = ask(up, question, previous_response_id=second.id, **settings)
    history = [*task, *first.output, *result, *second.output, {"role": "user", "content": question}]
    resent = ask(up, history, store=False, **settings)
    # The engine found the whole prompt in its cache, so the two have the same tokens.
    assert (resent.usage.input_tokens, waited(resent) < FRAME) == (chained.usage.input_tokens, True)


def test_a_branch_has_neither_its_sibling_nor_the_earlier_instructions(up):
    first = ask(up, "Hi", instructions=words(300))
    ask(up, words(300), previous_response_id=first.id)
    branch = ask(up, "Go on.", previous_response_id=first.id)
    history = [{"role": "user", "content": "Hi"}, *first.output, {"role": "user", "content": "Go on."}]
    assert branch.usage.input_tokens == ask(up, history).usage.input_tokens < 300


@pytest.mark.parametrize("given", [openai.omit, []])
def test_a_warmed_prompt_needs_no_more_input(up, given):
    warmed = ask(up, words(200), max_output_tokens=0)
    assert ask(up, given, previous_response_id=warmed.id).usage.input_tokens == warmed.usage.input_tokens


def test_to_another_team_or_salt_a_response_is_like_one_that_never_was(up):
    own, unknown = ask(up, salt="ann").id, "resp_" + "0" * 20
    wanted = refusal(up, unknown)
    assert wanted.code == "previous_response_not_found"
    for stranger in ({"by": "b", "salt": "ann"}, {"salt": "bob"}, {}):
        assert refusal(up, own, **stranger).message.replace(own, unknown) == wanted.message
    assert ask(up, previous_response_id=own, salt="ann").status == "completed"


@pytest.mark.parametrize(
    ("fields", "cause"), [({"store": False}, "`store: false`"), ({"model": "forgetful"}, "`reasoning.restore: false`")]
)
def test_what_may_not_be_stored_is_not_and_the_error_says_so(up, fields, cause):
    kept, private = words(20), words(20)
    ask(up, kept)
    response = ask(up, private, **fields)
    held = dump(up.redis())
    assert (response.store, kept in held, private in held) == (False, True, False)
    assert cause in refusal(up, response.id, **fields).message


def test_a_history_with_a_lost_part_is_refused(up):
    first = ask(up)
    second = ask(up, previous_response_id=first.id)
    assert up.redis().delete(f"cairn:v1:history:a::{first.id}") == 1
    assert refusal(up, second.id).code == "previous_response_not_found"


def test_large_inputs_and_long_histories_are_bounded(up):
    def padded(mebibytes):
        return [{"role": "user", "content": "Hi", "id": "x" * int(mebibytes * 2**20)}]

    large = ask(up, padded(2), max_output_tokens=1)
    assert (large.store, "over 2 MiB" in refusal(up, large.id).message) == (False, True)
    previous = None
    for _ in range(5):
        previous = ask(up, padded(1.9), previous_response_id=previous, max_output_tokens=1).id
    assert "over the limit of 8 MiB" in refusal(up, previous).message


def test_an_error_names_the_place_in_the_requests_own_input(up):
    assert "$.input[0]" in refusal(up, ask(up).id, [5]).message
    assert "$.previous_response_id" in refusal(up, 5).message
    assert refusal(up, "x" * 3 * 2**20).code == "previous_response_not_found"
