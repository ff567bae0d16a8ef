import pytest

from cairn_engines.wire import TOKEN_VARIABLE
from tests.rigs.continuation import MARKER, Continuation, Subject
from tests.rigs.cutter import cutter
from tests.rigs.pod_process import TOKEN
from tests.rigs.services import cairn_route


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
