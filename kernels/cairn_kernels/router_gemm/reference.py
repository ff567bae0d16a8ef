import torch

HIDDEN = 4096
EXPERTS = 256


def router_logits(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """In fp32: rounded to bf16, close logits would tie and route to other experts."""
    return hidden.float() @ weight.float().T
