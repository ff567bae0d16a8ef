"""Which kernels a worker was asked for, and what each needs on any engine. It imports neither torch nor Triton."""

import os

from cairn_kernels.refusal import Refusal

NAMES = ("attention", "indexer", "router-gemm", "moe-routing")
BATCH_DEPENDENT = ("attention", "router-gemm")
"""Their last bits depend on the size of the batch."""
_MAJOR_CAPABILITIES = (9, 10, 12)


def chosen() -> list[str]:
    return list(dict.fromkeys(os.environ.get("CAIRN_KERNELS", "").replace(",", " ").split()))


def vet_name(name: str) -> None:
    if name not in NAMES:
        raise Refusal(name, f"there is no such kernel; choose from {', '.join(NAMES)}")


def vet_gpu(name: str, major: int, minor: int) -> None:
    if name == "attention" and (major, minor) != (12, 0):
        raise Refusal(name, f"it is for sm_120 only, and this GPU is sm_{major}{minor}")
    if major not in _MAJOR_CAPABILITIES:
        raise Refusal(name, f"it is for Hopper and Blackwell, and this GPU is sm_{major}{minor}")


def vet_model_type(name: str, model_type: str) -> None:
    if model_type != "deepseek_v4":
        raise Refusal(name, f"it is for DeepSeek-V4-Flash, and this model's type is {model_type}")
