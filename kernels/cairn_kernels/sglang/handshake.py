"""A scheduler tells its parent that it is ready. That report also names the kernels that it runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from cairn_kernels.choice import chosen
from cairn_kernels.refusal import Refusal

KEY = "cairn_kernels"


def common(reports: Sequence[Mapping[str, Any]]) -> list[str]:
    """The chosen kernels that every report names."""
    return [name for name in chosen() if reports and all(name in report.get(KEY, ()) for report in reports)]


def demand(reports: Sequence[Mapping[str, Any]]) -> None:
    for name in chosen():
        if name not in common(reports):
            raise Refusal(
                name,
                "a scheduler started without it; see why in SGLang's log of its plug-ins, "
                "and if SGLANG_PLUGINS is set, add cairn_kernels to it",
            )
