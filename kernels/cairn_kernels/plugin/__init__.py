"""The entry point, which every process of vLLM calls.

vLLM swallows a failure to import a plug-in, but not a failure in calling it. So vLLM and Triton are imported late.
"""

from typing import Any

from cairn_kernels.choice import chosen, vet_gpu, vet_name
from cairn_kernels.refusal import Refusal, telling_kubernetes

WORKER_CLASS = "cairn_kernels.plugin.worker.Worker"


@telling_kubernetes()
def register() -> None:
    """Refuses what it can before any weight is loaded, and leaves the rest to the worker on each GPU."""
    if not (names := chosen()):
        return
    from vllm.platforms import current_platform

    for name in names:
        vet(name, current_platform)
    configure = current_platform.check_and_update_config

    @telling_kubernetes()
    def configure_with_our_worker(config: Any) -> None:
        if (theirs := config.parallel_config.worker_cls) not in ("auto", WORKER_CLASS):
            raise Refusal(names[0], f"it needs a worker class of its own; remove --worker-cls={theirs}")
        config.parallel_config.worker_cls = WORKER_CLASS
        configure(config)

    current_platform.check_and_update_config = configure_with_our_worker


def vet(name: str, platform: Any) -> None:
    vet_name(name)
    if not platform.is_cuda():
        raise Refusal(name, f"it needs an NVIDIA GPU, and vLLM is running on the {platform.device_name} platform")
    vet_gpu(name, *platform.get_device_capability())
