import signal

import pytest

from cairn_engines.wire import TOKEN_VARIABLE
from tests.rigs.continuation import MARKER, Continuation, Subject, assert_outlives_kills
from tests.rigs.cutter import cutter
from tests.rigs.pod_process import TOKEN
from tests.rigs.services import cairn_route, eventually
from tests.rigs.vllm.servers import servers_of, vllm_manifest, vllm_servers


class TestVllm(Continuation):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, running):
        with (
            cutter([running("hybrid").decode.url] * 2, MARKER) as proxy,
            cairn_route(proxy.urls, environment={TOKEN_VARIABLE: TOKEN}) as router,
        ):
            yield Subject(router, proxy)


class TestWithNoPrefillPool(Continuation):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls):
        with (
            servers_of(vllm_manifest("hybrid", prefill=None), "decode") as [server],
            cutter([server.url] * 2, MARKER) as proxy,
            cairn_route(proxy.urls, environment={TOKEN_VARIABLE: TOKEN}) as router,
        ):
            yield Subject(router, proxy)

    def test_no_feature_is_off(self, subject):
        eventually(lambda: not any(worker.get("note") for worker in subject.router.workers()))


def whole_server(server):
    server.signal(signal.SIGKILL)


def engine_alone(server):
    """The API server then says so in the stream."""
    server.service.child("EngineCore").kill()


@pytest.mark.timeout(3600)
def test_a_reply_outlives_a_server_that_is_killed(running):
    sound = running("hybrid").decode.url
    assert_outlives_kills(
        lambda: vllm_servers("hybrid", "decode"),
        lambda victim: cairn_route([victim, sound], environment={TOKEN_VARIABLE: TOKEN}),
        (engine_alone, whole_server),
    )
