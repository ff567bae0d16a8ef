import pytest

from tests.rigs.conformance import Conformance, Subject
from tests.rigs.vllm.servers import UNIT


class TestVllm(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, running):
        with (pair := running("hybrid")).route() as router:
            yield Subject("vLLM", router, pair.settled, UNIT)
