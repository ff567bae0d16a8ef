"""What a scheduler does on its GPU: it checks the kernels, swaps them in, and makes sure that the model has them."""

import logging
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from cairn_kernels import catalog
from cairn_kernels.precompile import adopt_from_image
from cairn_kernels.refusal import Refusal, telling_kubernetes
from cairn_kernels.sglang import handshake, requirements

log = logging.getLogger(__name__)


class Startup:
    """A draft model has a runner of its own. It loads later, and takes the same replacements."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._proved: list[str] = []
        self._in_use: list[str] = []

    @telling_kubernetes()
    def prove_and_swap(self, runner: Any) -> None:
        if runner.is_draft_worker or self._proved:
            return
        for name in self._names:
            requirements.vet_runner(name, runner)
        adopt_from_image()
        for name in self._names:
            catalog.check(name, runner.device)
            adapter(name).swap()
            self._proved.append(name)

    @telling_kubernetes()
    def confirm(self, _: None, runner: Any) -> None:
        if runner.is_draft_worker:
            return
        for name in self._proved:
            if not (layers := adapter(name).layers(runner)):
                raise Refusal(name, "the model, as SGLang built it, has no layer that would call it")
            log.info("The kernel %s matches its reference, and is in use in %d layers.", name, len(layers))
        self._in_use = self._proved

    def report(self, report: dict[str, Any], _: object) -> dict[str, Any]:
        return report | {handshake.KEY: self._in_use}


def adapter(name: str) -> ModuleType:
    """A module with `swap`, and `layers`, which refuses unless every such layer of a runner's model calls ours."""
    try:
        return import_module(f"cairn_kernels.sglang.{name.replace('-', '_')}")
    except ImportError as error:
        written_for = f"it is written for SGLang {requirements.RELEASE}"
        raise Refusal(name, f"{written_for}, and this build differs: {error}") from error
