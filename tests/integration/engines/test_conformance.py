import pytest

from tests.rigs.agent import Engines
from tests.rigs.conformance import ROWS, Conformance, Subject, table
from tests.rigs.facade import facade
from tests.rigs.services import cairn_route, stock_servers


def test_every_row_of_the_table_is_tested():
    assert table().keys() == ROWS


class TestWorker(Conformance):
    @pytest.fixture
    def subject(self, up_with_prefill):
        return Subject("Cairn's llama.cpp worker", up_with_prefill, Engines(up_with_prefill).settled)


class TestStock(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls):
        with stock_servers(1) as [server], cairn_route([server.url]) as router:
            yield Subject("Stock llama.cpp", router, Engines(router).settled)


class TestAnyOther(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls):
        with stock_servers(1) as [server], facade(server.url) as proxy, cairn_route([proxy.url]) as router:
            yield Subject("Other OpenAI servers", router, lambda: None)
