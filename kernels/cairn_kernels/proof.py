"""A kernel with what proves it: its reference, the cases to try, and what counts as agreement."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Arguments = tuple[Any, ...]
Case = Callable[[torch.Generator], Arguments]


@dataclass(frozen=True, kw_only=True)
class Proof:
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    compare: Callable[[Any, Any, Arguments], None]
    """Takes the kernel's result, the reference's, and their arguments. Raises AssertionError."""
    edges: Mapping[str, Case]
    """Between them they launch every variant that serving does, so they are also what is compiled ahead."""
    workloads: Mapping[str, Case]
    least_bytes: Callable[..., int]
    """The memory traffic that no kernel could avoid, for these arguments."""

    def check(self, arguments: Arguments) -> None:
        self.compare(self.kernel(*arguments), self.reference(*arguments), arguments)


def draw(case: Case, device: torch.device | str, seed: int = 0) -> Arguments:
    """On the CPU first, so that every device gets the same numbers."""
    arguments: Arguments = _moved(case(torch.Generator().manual_seed(seed)), device)
    return arguments


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, torch.Tensor):
        # `to` would close the gaps between a cache's pages.
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(part, device) for part in value)
    return value
