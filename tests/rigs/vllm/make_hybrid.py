"""A tiny model of the Qwen3.5 architecture, with a vision tower, that follows the script. Runs in vLLM's environment.

Half of its residual stream holds the script, and no layer writes there. The layers are random, and fill the other
half at full strength. So after a token that is off the script, its log-probabilities depend on all of the context.

    python -m tests.rigs.vllm.make_hybrid TOKENIZER_DIR OUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AddedToken, AutoTokenizer, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from tests.rigs.script import ADDED, successors, token_ids

WIDTH, SCRIPT = 256, slice(0, 128)
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
PATCHES = {"patch_size": 16, "temporal_patch_size": 2}


def configuration(tokenizer):
    text = {
        "vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 32768,
        "hidden_size": WIDTH, "intermediate_size": 512, "initializer_range": 0.08,
        "num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2], "mrope_interleaved": True,
        },
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": WIDTH}
    markers = {name: tokenizer.convert_tokens_to_ids(token) for name, token in VISION_TOKENS.items()}
    vision |= PATCHES | {"initializer_range": 0.2}
    return Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=False, **markers)


@torch.no_grad()
def teach(model, ids):
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight[SCRIPT] = 0
        elif name.endswith("A_log"):
            weight.copy_(torch.tensor([0.0005, 0.05]).log())  # One head remembers thousands of tokens.
    embedding, head = model.get_input_embeddings().weight.normal_(), model.lm_head.weight.normal_(std=0.13)
    pairs = successors(ids)
    embedding[sorted(set(range(len(embedding))) - {token for token, _ in pairs}), SCRIPT] = 0
    head[:, SCRIPT] = 0
    for token, following in pairs:
        head[following, SCRIPT] += 0.8 * embedding[token, SCRIPT]


def main(tokenizer_dir, out):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_dir)
    ids = token_ids(json.loads((tokenizer_dir / "tokenizer.json").read_bytes())["model"]["vocab"])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    tokenizer.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(out)

    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(configuration(tokenizer))
    teach(model, ids)
    model.to(torch.bfloat16).save_pretrained(out)

    pixels = PATCHES | {"merge_size": 2, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}}
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "processor_class": "Qwen3VLProcessor"}
    for file, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (out / file).write_text(json.dumps(pixels | kind))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
