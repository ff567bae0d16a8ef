"""A test that asks for `pair` runs on the hybrid and the dense model. A pair takes a minute or two to start."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import pytest

from tests.rigs.services import Service
from tests.rigs.sglang.servers import UNITS, Server, route_over, servers_of, settled, sglang_manifest


@dataclass
class Pair:
    unit: int
    prefill: Server
    decode: Server
    router: Service

    def settled(self):
        return settled(self.prefill, self.decode)


@pytest.fixture(scope="session")
def running():
    """The pairs that have been asked for so far."""
    with ExitStack() as stack:

        @cache
        def start(kind):
            servers = stack.enter_context(servers_of(sglang_manifest(kind)))
            return Pair(UNITS[kind], *servers, stack.enter_context(route_over(servers)))

        yield start


@pytest.fixture(params=[pytest.param("hybrid", marks=pytest.mark.smoke), "dense"])
def pair(request, running):
    return running(request.param)


@pytest.fixture(scope="session")
def single():
    """The dense model on one server, whose cache is as small as that of the full-cache workload."""
    with servers_of(sglang_manifest("dense", "--max-total-tokens=16384", paired=False)) as [server]:
        yield server
