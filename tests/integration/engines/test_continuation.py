import openai
import pytest

from tests.rigs.continuation import MARKER, Continuation, Subject, ask_chat, question
from tests.rigs.cutter import cutter
from tests.rigs.facade import facade
from tests.rigs.services import cairn_route, stock_servers


@pytest.fixture(scope="module")
def subject():
    with (
        stock_servers(3) as servers,
        cutter([one.url for one in servers], MARKER) as proxy,
        cairn_route(proxy.urls) as router,
    ):
        yield Subject(router, proxy)


class TestStock(Continuation):
    pass


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "it follows a grammar"),
        ({"tools": None, "logprobs": True}, "the request has `logprobs`"),
    ],
)
def test_what_cannot_be_continued_ends_with_an_error_that_says_why(subject, fields, cause):
    with pytest.raises(openai.APIError, match=f"cannot be continued, because {cause}"):
        subject.cut(ask_chat, question(), 30, **fields)
    assert subject.newest_record()["continued_from"] == []


def test_a_request_is_not_tried_on_a_third_worker_after_two_have_died_with_it(subject):
    with pytest.raises(openai.APIError, match="several workers have failed with it"):
        subject.cut(ask_chat, question(), 30, 30)


def test_any_other_server_starts_again_only_if_the_client_has_no_text(stock):
    with facade(stock[0]) as plain, cutter([plain.url] * 2, MARKER) as proxy, cairn_route(proxy.urls) as router:
        subject, asked = Subject(router, proxy), question()
        assert subject.cut(ask_chat, asked, 1) == subject.uncut(ask_chat, asked)[0]
        with pytest.raises(openai.APIError, match="its server cannot render a prompt"):
            subject.cut(ask_chat, asked, 30)
