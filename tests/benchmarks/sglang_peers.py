"""`make bench-sglang`: Cairn beside smg in its prefill/decode mode, over one pair of real SGLang servers."""

import argparse
import asyncio
from functools import partial

from cairn_bench.report import table
from cairn_bench.workload import Workload
from tests.benchmarks.peers import PAUSE_S, Target, against_best_peer, peer_router, pooled, run
from tests.rigs.scripted_model import scripted_model
from tests.rigs.sglang.servers import route_over, servers_of, settled, sglang_manifest


def peer(python, prefill, decode):
    flags = ["--pd-disaggregation", "--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    return peer_router([python, "-m", "smg.launch_router"], *flags)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smg", required=True, metavar="PYTHON")
    python = parser.parse_args().smg
    workload, summaries = Workload(script=scripted_model().script, pause_s=PAUSE_S), {}
    with servers_of(sglang_manifest("hybrid"), token="") as servers:
        contestants = {
            "smg, prefill/decode": partial(peer, python, *servers),
            "cairn route": partial(route_over, servers),
        }
        for name, start in contestants.items():
            settled(*servers)
            assert all(server.post("/flush_cache").ok for server in servers)
            with start() as router:
                target = Target(router.url, [server.url for server in servers])
                summaries[name] = pooled([asyncio.run(run(target, workload))])
    print(table(summaries), "", *against_best_peer(summaries), sep="\n")


if __name__ == "__main__":
    main()
