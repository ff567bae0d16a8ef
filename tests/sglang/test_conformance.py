import pytest

from tests.rigs.conformance import Conformance, Subject
from tests.rigs.sglang.servers import route_over, settled


class TestPair(Conformance):
    @pytest.fixture
    def subject(self, running):
        pair = running("hybrid")
        return Subject("SGLang", pair.router, pair.settled, pair.unit)


class TestSingleServer(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, single):
        with route_over([single]) as router:
            yield Subject("SGLang", router, lambda: settled(single))

    test_disaggregation = None
