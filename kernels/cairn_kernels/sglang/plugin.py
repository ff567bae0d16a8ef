"""The entry point, which every process of SGLang calls.

SGLang swallows a failure in this call, but not one in a hook. So all that can fail is in the hooks.
"""

from typing import Any

from cairn_kernels.choice import chosen
from cairn_kernels.sglang import handshake

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_CONTROLLER = "sglang.srt.managers.data_parallel_controller.DataParallelController"


def register() -> None:
    if not chosen():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from cairn_kernels.sglang.startup import Startup

    startup = Startup(chosen())
    HookRegistry.register(f"{_RUNNER}.load_model", startup.prove_and_swap, HookType.BEFORE)
    # By then the model, its caches and its attention are built, and no CUDA graph is captured yet.
    HookRegistry.register(f"{_RUNNER}.init_attention_backends", startup.confirm, HookType.AFTER)
    HookRegistry.register(f"{_SCHEDULER}.get_init_info", startup.report, HookType.AFTER)
    HookRegistry.register(f"{_CONTROLLER}.get_init_info", _report_for_the_ranks, HookType.AFTER)


def _report_for_the_ranks(report: dict[str, Any], controller: Any) -> dict[str, Any]:
    """With data parallelism, the launcher hears only from the schedulers' controller."""
    return report | {handshake.KEY: handshake.common(controller._scheduler_init_infos)}
