"""vLLM's worker for one GPU, which checks the kernels there, swaps them in, and makes sure that the model has them."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from vllm import __version__, envs
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker

from cairn_kernels import catalog
from cairn_kernels.plugin import chosen, vet
from cairn_kernels.precompile import adopt
from cairn_kernels.refusal import Refusal, telling_kubernetes

_VLLM_RELEASE = "0.33"

# vLLM shows only the loggers below its own.
log = init_logger(f"vllm.{__name__}")


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        if not (names := chosen()):
            # vLLM does not pass this variable on to the nodes of a Ray cluster.
            raise RuntimeError("This worker is for Cairn's kernels, and has none. Set CAIRN_KERNELS on every node.")
        with telling_kubernetes():
            if compiled := os.environ.get("CAIRN_KERNELS_COMPILED"):
                adopt(Path(compiled))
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
    if not __version__.startswith(f"{_VLLM_RELEASE}."):
        raise Refusal(name, f"it is written for vLLM {_VLLM_RELEASE}, and this is {__version__}")
    try:
        return import_module(f"cairn_kernels.plugin.{name.replace('-', '_')}")
    except ImportError as error:
        raise Refusal(name, f"it is written for vLLM {_VLLM_RELEASE}, and this build differs: {error}") from error


def vet_model(name: str, config: Any) -> None:
    if (model_type := config.model_config.hf_config.model_type) != "deepseek_v4":
        raise Refusal(name, f"it is for DeepSeek-V4-Flash, and this model's type is {model_type}")
    if envs.VLLM_BATCH_INVARIANT and name in ("attention", "router-gemm"):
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
