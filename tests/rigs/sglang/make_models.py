"""A tiny dense model and a tiny hybrid one, which follow the script. Runs in SGLang's environment.

python -m tests.rigs.sglang.make_models FOLDER, where FOLDER has smollm2
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from tests.rigs.scripted_weights import HYBRID_LAYERS, SHAPE, scripted_tokenizer, teach


def main(folder):
    tokenizer, ids = scripted_tokenizer(folder / "smollm2")
    shape = SHAPE | {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    hybrid = Qwen3_5TextConfig(**shape, **HYBRID_LAYERS)
    hybrid.full_attention_interval = 4  # SGLang goes by this, which the constructor drops.
    torch.manual_seed(0)
    for name, model in {"dense": LlamaForCausalLM(LlamaConfig(**shape)), "hybrid": Qwen3_5ForCausalLM(hybrid)}.items():
        teach(model, ids)
        model.save_pretrained(folder / name)
        (folder / name / "model.safetensors").chmod(0o644)  # For the pods' user.
        tokenizer.save_pretrained(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
