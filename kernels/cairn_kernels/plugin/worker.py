"""vLLM's worker for one GPU, which checks the kernels there, swaps them in, and makes sure that the model has them."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from vllm import __version__, envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker

from cairn_kernels import catalog
from cairn_kernels.choice import BATCH_DEPENDENT, chosen, vet_model_type
from cairn_kernels.plugin import vet
from cairn_kernels.precompile import adopt_from_image
from cairn_kernels.refusal import Refusal, telling_kubernetes

_RELEASES = ("0.33", "0.34", "0.35", "0.36")
_WRITTEN_FOR = f"it is written for vLLM {_RELEASES[0]} to {_RELEASES[-1]}"

# vLLM shows only the loggers below its own.
log = init_logger(f"vllm.{__name__}")


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        if not (names := chosen()):
            # vLLM does not pass this variable on to the nodes of a Ray cluster.
            raise RuntimeError("This worker is for Cairn's kernels, and has none. Set CAIRN_KERNELS on every node.")
        with telling_kubernetes():
            adopt_from_image()
            for name in names:
                vet(name, current_platform)
                vet_model(name, self.vllm_config)
                catalog.check(name, self.device)
                adapter(name).swap()
            super().load_model(**options)
            confirm(names, self.get_model())


def adapter(name: str) -> ModuleType:
    """A module with `swap`, `layers` and `OURS`. It imports the model, which vLLM does only once it has its GPU."""
    # Another release could build our class and never call the private method that it overrides.
    if ".".join(__version__.split(".")[:2]) not in _RELEASES:
        raise Refusal(name, f"{_WRITTEN_FOR}, and this is {__version__}")
    try:
        return import_module(f"cairn_kernels.plugin.{name.replace('-', '_')}")
    except ImportError as error:
        raise Refusal(name, f"{_WRITTEN_FOR}, and this build differs: {error}") from error


def vet_model(name: str, config: Any) -> None:
    vet_model_type(name, config.model_config.hf_config.model_type)
    if envs.VLLM_BATCH_INVARIANT and name in BATCH_DEPENDENT:
        raise Refusal(name, "its last bits depend on the size of the batch; unset VLLM_BATCH_INVARIANT")


def confirm(names: Sequence[str], model: torch.nn.Module) -> None:
    for name in names:
        layers = adapter(name).layers(model)
        if not layers:
            raise Refusal(name, "the model, as vLLM built it, has no layer that would call it")
        for layer in layers:
            if not isinstance(layer, adapter(name).OURS):
                raise Refusal(name, f"vLLM chose {type(layer).__name__} instead; remove the flag that picks a backend")
        log.info("The kernel %s matches its reference, and is in use in %d layers.", name, len(layers))
