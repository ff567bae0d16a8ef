"""A test that asks for `pair` runs on the dense and the hybrid model. A pair takes a minute or two to start."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import pytest

from tests.rigs.agent import words
from tests.rigs.vllm.agent import AGENTS, ROUNDING, distance, from_nothing
from tests.rigs.vllm.servers import BIN, Server, route_over, settled, vllm_servers

MIN_TOKENS = 512


@dataclass
class Pair:
    kind: str
    prefill: Server
    decode: Server

    def route(self, decode=None, prefill=None, min_tokens=MIN_TOKENS):
        return route_over([decode or self.decode], [prefill or self.prefill], f"--min-tokens={min_tokens}")

    def agent(self, router, system_tokens=20):
        return AGENTS[self.kind](router.url, words(system_tokens))

    def settled(self):
        return settled(self.prefill, self.decode)

    def assert_right(self, agent, response):
        assert distance(response, from_nothing(self.decode, agent, response)) < ROUNDING


@pytest.fixture(params=["hybrid", "dense", "sliding"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def running():
    """The pairs that have been asked for so far."""
    with ExitStack() as stack:
        yield cache(lambda kind: Pair(kind, *stack.enter_context(vllm_servers(kind, "prefill", "decode"))))


@pytest.fixture(scope="module")
def sliding_pair():
    """It ends with its module, since a third pair would leave no memory for the servers that later tests start."""
    with vllm_servers("sliding", "prefill", "decode") as servers:
        yield Pair("sliding", *servers)


@pytest.fixture
def pair(request, running, kind):
    """Idle, and with empty caches."""
    pair = request.getfixturevalue("sliding_pair") if kind == "sliding" else running(kind)
    pair.settled()
    for server in (pair.prefill, pair.decode):
        assert server.post("/reset_prefix_cache").ok
    return pair


@pytest.fixture(scope="module")
def vllm_on_path():
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("PATH", str(BIN), prepend=os.pathsep)
        yield


@pytest.fixture
def router(pair):
    with pair.route() as started:
        yield started


def pytest_collection_modifyitems(config, items):
    """`only("hybrid")` names other models for a test."""

    def wanted(item):
        only = item.get_closest_marker("only")
        kinds = only.args if only else ("hybrid",) if config.option.markexpr == "smoke" else ("hybrid", "dense")
        return "pair" not in item.fixturenames or item.callspec.params["kind"] in kinds

    items[:] = filter(wanted, items)
