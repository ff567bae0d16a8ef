"""What the kernels ask of their operands."""

import torch
import triton
import triton.language as tl

# The interpreter's bf16 arithmetic is silently wrong.
DOT_TYPE = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)


def expect(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int | None, padded: bool = False) -> None:
    """None stands for any size. If `padded`, there may be gaps along the first dimension."""
    fits = tensor.ndim == len(shape) and all(size in (None, tensor.shape[i]) for i, size in enumerate(shape))
    if tensor.dtype != dtype or not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be {dtype} of shape [{wanted}], and is {tensor.dtype} of {list(tensor.shape)}.")
    if not (tensor[:1] if padded else tensor).is_contiguous():
        raise ValueError(f"{name} must be contiguous, and has the strides {list(tensor.stride())}.")
