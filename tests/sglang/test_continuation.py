import signal

import pytest

from cairn_engines.wire import TOKEN_VARIABLE
from tests.rigs.continuation import MARKER, Continuation, Subject, assert_outlives_kills
from tests.rigs.cutter import cutter
from tests.rigs.pod_process import TOKEN
from tests.rigs.services import cairn_route
from tests.rigs.sglang.servers import servers_of, sglang_manifest


class TestPair(Continuation):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, running):
        pair = running("dense")
        with (
            cutter([pair.decode.url] * 2, MARKER) as proxy,
            cairn_route([pair.prefill.url, *proxy.urls], environment={TOKEN_VARIABLE: TOKEN}) as router,
        ):
            yield Subject(router, proxy)


def whole_server(server):
    server.signal(signal.SIGKILL)


@pytest.mark.timeout(3600)
def test_a_reply_outlives_a_decode_server_that_is_killed(running):
    pair = running("dense")
    assert_outlives_kills(
        lambda: servers_of(sglang_manifest("dense"), "decode"),
        lambda victim: cairn_route([pair.prefill.url, victim, pair.decode.url], environment={TOKEN_VARIABLE: TOKEN}),
        (whole_server,),
    )
