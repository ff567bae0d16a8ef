"""A tiny model of the Qwen3.5 architecture, with a vision tower, that follows the script. Runs in vLLM's environment.

python -m tests.rigs.vllm.make_hybrid TOKENIZER_DIR OUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from tests.rigs.scripted_weights import HYBRID_LAYERS, SHAPE, WIDTH, scripted_tokenizer, teach

VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
PATCHES = {"patch_size": 16, "temporal_patch_size": 2}


def configuration(tokenizer):
    text = SHAPE | HYBRID_LAYERS | {
        "vocab_size": len(tokenizer),
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2], "mrope_interleaved": True,
        },
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": WIDTH}
    markers = {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
    vision |= PATCHES | {"initializer_range": 0.2}
    return Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=False, **markers)


def main(tokenizer_dir, out):
    tokenizer, ids = scripted_tokenizer(tokenizer_dir)
    tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(out)

    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(configuration(tokenizer))
    teach(model, ids)
    model.save_pretrained(out)

    pixels = PATCHES | {"merge_size": 2, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
    for file, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (out / file).write_text(json.dumps(pixels | kind))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
