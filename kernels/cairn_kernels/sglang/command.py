"""The `sglang` command, which also waits for every scheduler to report the kernels.

SGLang only logs a plug-in that fails, so this check cannot be left to the plug-in.
"""

import sys
from typing import Any

from sglang import launch_server
from sglang.cli import main as cli

from cairn_kernels.choice import chosen
from cairn_kernels.refusal import Refusal, telling_kubernetes
from cairn_kernels.sglang import handshake, requirements

_run_server = launch_server.run_server


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # The other types of server do not go through `run_server`.
        sys.argv.append("--model-type=llm")
    launch_server.run_server = run_server
    try:
        with telling_kubernetes():
            cli.main()
    except Refusal as refusal:
        sys.exit(str(refusal))


def run_server(arguments: Any) -> None:
    if not (names := chosen()):
        sys.exit("This command is for Cairn's kernels, and has none. Set CAIRN_KERNELS on every node.")
    for name in names:
        requirements.vet_launch(name, arguments)
    # Not before SGLang has loaded its plug-ins.
    from sglang.srt.entrypoints import engine

    wait = engine._wait_for_scheduler_ready

    def wait_for_the_kernels(*given: Any, **options: Any) -> Any:
        reports = wait(*given, **options)
        handshake.demand(reports)
        return reports

    engine._wait_for_scheduler_ready = wait_for_the_kernels
    _run_server(arguments)
