"""Making a tiny transformers model follow the script. Runs in an engine's environment.

Half of the residual stream holds the script, and no layer writes there. The layers are random, and fill the other
half at full strength. So after a token that is off the script, log-probabilities depend on all of the context.
"""

import json

import torch
from transformers import AddedToken, AutoTokenizer

from tests.rigs.script import ADDED, second_choices, successors, token_ids

WIDTH, SCRIPT = 256, slice(0, 128)

SHAPE = {
    "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 32768,
    "hidden_size": WIDTH, "intermediate_size": 512, "initializer_range": 0.08,
    "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
}  # fmt: skip
HYBRID_LAYERS = {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip


def scripted_tokenizer(folder):
    """SmolLM2's, with the script's own tokens. Returns it with the ids of all tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    return tokenizer, token_ids(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"])


@torch.no_grad()
def teach(model, ids):
    for name, weight in model.get_decoder().named_parameters():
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
    for token, following in second_choices(ids):
        head[following, SCRIPT] += 0.5 * embedding[token, SCRIPT]
