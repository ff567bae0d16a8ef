"""The entry point, which every process of vLLM calls.

vLLM swallows a failure to import a plug-in, but not a failure in calling it. So vLLM and Triton are imported late.
"""

import os
from typing import Any

from cairn_kernels.refusal import Refusal, telling_kubernetes

WORKER_CLASS = "cairn_kernels.plugin.worker.Worker"
_NAMES = ("attention", "indexer", "router-gemm", "moe-routing")
_MAJOR_CAPABILITIES = (9, 10, 12)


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


def chosen() -> list[str]:
    return list(dict.fromkeys(os.environ.get("CAIRN_KERNELS", "").replace(",", " ").split()))


def vet(name: str, platform: Any) -> None:
    if name not in _NAMES:
        raise Refusal(name, f"there is no such kernel; choose from {', '.join(_NAMES)}")
    if not platform.is_cuda():
        raise Refusal(name, f"it needs an NVIDIA GPU, and vLLM is running on the {platform.device_name} platform")
    major, minor = platform.get_device_capability()
    if name == "attention" and (major, minor) != (12, 0):
        raise Refusal(name, f"it is for sm_120 only, and this GPU is sm_{major}{minor}")
    if major not in _MAJOR_CAPABILITIES:
        raise Refusal(name, f"it is for Hopper and Blackwell, and this GPU is sm_{major}{minor}")
