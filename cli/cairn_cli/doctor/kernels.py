"""Each kernel beside the engine's own, by the kernels' benchmark."""

import re
from collections.abc import Sequence

from cairn_cli.doctor.programs import ProgramFailed, output_of
from cairn_cli.doctor.report import Finding

_TIMEOUT_S = 1800
_ROW = re.compile(r"^\| ([\w-]+) \|.*\| (\d+\.\d+) \|$", re.MULTILINE)
_NO_FAULT_OF_THEIRS = re.compile(r"No module named|out of memory")


def time_kernels(command: Sequence[str]) -> Finding:
    try:
        table = output_of(*command, "bench", timeout_s=_TIMEOUT_S).strip()
    except ProgramFailed as error:
        # With no traceback, the benchmark never started, as when kubectl may not enter the pod.
        failed = "Traceback" in error.stderr and not _NO_FAULT_OF_THEIRS.search(error.stderr)
        return Finding("kernels", "failed" if failed else "unknown", str(error), error.stdout.strip())
    rows = _ROW.findall(table)
    if not rows:
        return Finding("kernels", "unknown", "The benchmark timed nothing.", table)
    if slower := sorted({name for name, speed_up in rows if float(speed_up) < 1}):
        return Finding("kernels", "warning", f"Slower than the baseline in some workload: {', '.join(slower)}.", table)
    return Finding("kernels", "passed", "Each matches its reference, and none is slower than its baseline.", table)
