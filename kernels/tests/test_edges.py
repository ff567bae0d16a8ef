"""The cases that a worker checks at start-up, and that this check can fail."""

from dataclasses import replace

import pytest
import torch

from cairn_kernels import catalog
from cairn_kernels.catalog import PROOFS
from cairn_kernels.proof import draw
from cairn_kernels.refusal import Refusal

EDGES = [(name, edge) for name, proof in PROOFS.items() for edge in proof.edges]


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "edge"), EDGES)
def test_a_kernel_matches_its_reference(name, edge, device):
    PROOFS[name].check(draw(PROOFS[name].edges[edge], device))


def _nearer(selection):
    return selection._replace(lengths=(selection.lengths - 1).clamp(min=0))


def _raise(*_):
    raise RuntimeError("CUDA error:\nan illegal instruction")


FAULTS = {
    "a sink counted twice": ("attention", lambda run, q, w, c, sinks, scale: run(q, w, c, sinks + 0.693, scale)),
    "a window one short": ("attention", lambda run, q, window, *rest: run(q, _nearer(window), *rest)),
    "the newest entry unseen": ("indexer", lambda run, q, w, contexts: run(q, w, _nearer(contexts))),
    "a head left out": ("indexer", lambda run, q, w, c: run(q, w * (torch.arange(64) > 0), c)),
    "one entry twice": ("indexer", lambda run, *given: run(*given)[:, [0, *range(511)]]),
    "logits through bf16": ("router-gemm", lambda run, *given: run(*given).bfloat16().float()),
    "no bias": ("moe-routing", lambda run, logits, bias, *rest: run(logits, bias * 0, *rest)),
    "weights that sum to 1": ("moe-routing", lambda run, logits, bias, _, padding: run(logits, bias, 1.0, padding)),
    "a crash": ("router-gemm", _raise),
}


@pytest.mark.smoke
@pytest.mark.parametrize(("name", "fault"), FAULTS.values(), ids=FAULTS)
def test_the_check_refuses_a_faulty_kernel_in_one_line(name, fault, monkeypatch):
    proof = PROOFS[name]
    monkeypatch.setitem(PROOFS, name, replace(proof, kernel=lambda *given: fault(proof.reference, *given)))
    with pytest.raises(
        Refusal, match=f"^The kernel {name} cannot be used: it fails its check on cpu, in the case '.*$"
    ):
        catalog.check(name, "cpu")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (
            "attention",
            torch.Tensor.half,
            r"queries must be torch.bfloat16 of shape \[any, any, 512\], and is .*float16",
        ),
        ("indexer", lambda queries: queries[:, :32], r"queries must be .* \[1, 64, 128\], and is .* \[1, 32, 128\]"),
        ("router-gemm", lambda hidden: hidden.repeat(1, 2)[:, ::2], "hidden must be contiguous"),
        ("moe-routing", torch.Tensor.bfloat16, "logits must be torch.float32"),
    ],
)
def test_a_wrong_operand_is_named(name, spoil, message, device):
    first, *rest = draw(PROOFS[name].edges["one token"], device)
    with pytest.raises(ValueError, match=message):
        PROOFS[name].kernel(spoil(first), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "edge"), EDGES)
def test_a_graph_captured_on_zeros_replays_on_real_data(name, edge):
    proof = PROOFS[name]
    arguments = draw(proof.edges[edge], "cuda")
    tensors = [
        part for one in arguments for part in (one if isinstance(one, tuple) else [one]) if torch.is_tensor(part)
    ]
    data = [tensor.clone() for tensor in tensors]
    eager = proof.kernel(*arguments)
    for tensor in tensors:
        tensor.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = proof.kernel(*arguments)
    for tensor, values in zip(tensors, data, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
