"""LoRA adapters for the dense model."""

import json

import numpy as np
import safetensors.numpy

WIDTH, RANK = 576, 8


def write_adapter(folder, seed=0, stem="model"):
    """Random weights, in PEFT's format."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    chance, shapes = np.random.default_rng(seed), {"A": (RANK, WIDTH), "B": (WIDTH, RANK)}
    tensors = {
        f"base_model.model.{stem}.layers.{layer}.self_attn.o_proj.lora_{half}.weight": chance.normal(0, 0.1, shape)
        for layer in range(30)
        for half, shape in shapes.items()
    }
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
