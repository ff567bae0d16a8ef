"""What the kernels need of SGLang and its flags, as far as that is known before a weight is loaded."""

from typing import Any

import torch
from sglang.version import __version__

from cairn_kernels.choice import BATCH_DEPENDENT, NAMES, vet_gpu, vet_model_type, vet_name
from cairn_kernels.refusal import Refusal

RELEASE = "1.0"

# Each flag, with the kernels that it rules out, and why.
_CONFLICTS = {
    "use_ray": (NAMES, "nothing would confirm that Ray's actors run it"),
    "encoder_only": (NAMES, "an encoder has no layer that would call it"),
    "enable_nvidia_megakernel": (NAMES, "a megakernel takes the place of the layers that call it"),
    "enable_torch_compile": (NAMES, "a compiled model may not call it"),
    "enable_deterministic_inference": (BATCH_DEPENDENT, "its last bits depend on the size of the batch"),
    "enable_deepseek_v4_fp4_indexer": (("indexer",), "it reads an fp8 cache"),
    "enable_hisparse": (("indexer",), "it does not fetch entries from the host"),
    "enable_return_indexer_topk": (("indexer",), "it does not record its choices"),
}


def vet_launch(name: str, arguments: Any) -> None:
    vet_name(name)
    # Another release could take our replacements and never call them.
    if not __version__.startswith(f"{RELEASE}."):
        raise Refusal(name, f"it is written for SGLang {RELEASE}, and this is {__version__}")
    for flag, (names, reason) in _CONFLICTS.items():
        if name in names and getattr(arguments, flag):
            raise Refusal(name, f"{reason}; remove --{flag.replace('_', '-')}")


def vet_runner(name: str, runner: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    # Some flags turn others on.
    vet_launch(name, resolving_view(runner.server_args))
    # On ROCm the device is called cuda too.
    if (platform := "rocm" if torch.version.hip else runner.device) != "cuda":
        raise Refusal(name, f"it needs an NVIDIA GPU, and SGLang is running on the {platform} platform")
    vet_gpu(name, *torch.cuda.get_device_capability())
    vet_model_type(name, runner.model_config.hf_config.model_type)
