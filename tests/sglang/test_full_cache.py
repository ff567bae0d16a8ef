"""More agents than fit in the KV cache."""

import asyncio

from cairn_bench.workload import FULL_CACHE
from tests.benchmarks.full_cache import run
from tests.rigs.sglang.servers import route_over, settled


def test_a_batch_computes_little_twice(single):
    settled(single)
    with route_over([single]) as router:
        assert asyncio.run(run([router], [single], FULL_CACHE)).computed_over_new <= 1.6
