"""A tiny vision tower with random weights, with which the scripted model takes images, and images for it."""

import base64
from functools import cache

import gguf
import numpy as np

from cairn_worker.weights.convert import finish
from tests.rigs.scripted_model import WIDTH, scripted_model

SIDE, PATCH, VISION_WIDTH = 64, 4, 32
IMAGE_TOKENS = (SIDE // PATCH // 2) ** 2


@cache
def projector():
    """It lies beside the model."""
    path = scripted_model().path.with_name("mmproj.gguf")
    out = gguf.GGUFWriter(path, "clip")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("gemma3")
    out.add_vision_image_size(SIDE)
    out.add_vision_patch_size(PATCH)
    out.add_vision_embedding_length(VISION_WIDTH)
    out.add_vision_feed_forward_length(2 * VISION_WIDTH)
    out.add_vision_projection_dim(WIDTH)
    out.add_vision_projector_scale_factor(2)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    shapes = {
        "v.patch_embd": (VISION_WIDTH, 3, PATCH, PATCH),
        "v.position_embd": ((SIDE // PATCH) ** 2, VISION_WIDTH),
        **{f"v.blk.0.attn_{part}": (VISION_WIDTH, VISION_WIDTH) for part in ("q", "k", "v", "out")},
        "v.blk.0.ffn_up": (2 * VISION_WIDTH, VISION_WIDTH),
        "v.blk.0.ffn_down": (VISION_WIDTH, 2 * VISION_WIDTH),
        "mm.input_projection": (VISION_WIDTH, WIDTH),
        **dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"), (VISION_WIDTH,)),
    }
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        out.add_tensor(f"{name}.weight", random.normal(0, 0.5, shape).astype(np.float32))
    finish(out)
    return path


def image(shade):
    """A content part with a square of one colour."""
    data = base64.b64encode(b"P6 8 8 255 " + bytes([shade, 255 - shade, 0]) * 64).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{data}"}}
