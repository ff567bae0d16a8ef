"""Each kernel beside its baseline, in the same run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
import triton

from cairn_kernels.catalog import PROOFS
from cairn_kernels.proof import Arguments, draw

Call = Callable[[], object]
Timer = Callable[[Call], float]
# Far more than any card's L2 cache holds.
_COPY_BYTES = 2**30


def report(names: Iterable[str], device: str, time_s: Timer) -> Iterator[str]:
    """The lines of a Markdown table."""
    peer, baseline = ("vLLM", _vllms) if find_spec("vllm") else ("torch.compile", _compiled_reference)
    bytes_per_s = _bandwidth(device, time_s)
    yield f"Torch {torch.__version__}, Triton {triton.__version__}. A copy moves {bytes_per_s / 1e9:.0f} GB/s."
    yield ""
    yield f"| Kernel | Workload | Cairn, µs | {peer}, µs | Speed-up | Share of bandwidth |"
    yield "|---|---|---|---|---|---|"
    for name in names:
        proof = PROOFS[name]
        for workload, case in proof.workloads.items():
            arguments = draw(case, device)
            proof.check(arguments)
            ours_s, theirs_s = time_s(partial(proof.kernel, *arguments)), time_s(baseline(name, arguments))
            share = proof.least_bytes(*arguments) / ours_s / bytes_per_s
            figures = f"{ours_s * 1e6:.1f} | {theirs_s * 1e6:.1f} | {theirs_s / ours_s:.2f} | {share:.0%}"
            yield f"| {name} | {workload} | {figures} |"


def replay_s(call: Call) -> float:
    """The median time of a CUDA graph, as decoding runs it, with the L2 cache flushed before each replay."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return float(triton.testing.do_bench(graph.replay, return_mode="median")) / 1000


def _bandwidth(device: str, time_s: Timer) -> float:
    source, target = torch.empty((2, _COPY_BYTES), dtype=torch.uint8, device=device)
    return 2 * _COPY_BYTES / time_s(partial(target.copy_, source))


def _vllms(name: str, arguments: Arguments) -> Call:
    from cairn_kernels.baselines import BASELINES

    return BASELINES[name](*arguments)


def _compiled_reference(name: str, arguments: Arguments) -> Call:
    # Each shape is compiled anew, and there is a limit to how often.
    torch.compiler.reset()
    return partial(torch.compile(PROOFS[name].reference, fullgraph=True, dynamic=False), *arguments)
