"""A plug-in with which SGLang on a CPU transfers KV cache, and keeps a hybrid model's checkpoints, as on a GPU."""

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def checkpoint_while_decoding(backend, batch, conv_states, ssm_states, cache_indices, *_):
    if batch.mamba_track_mask is None:
        return
    for row in batch.mamba_track_mask[: batch.batch_size].nonzero().flatten():
        checkpoint = backend.forward_metadata.mamba_track_indices[row]
        conv_states[checkpoint] = conv_states[cache_indices[row]]
        ssm_states[checkpoint] = ssm_states[cache_indices[row]]


def seeded_noise(seeds, positions, columns):
    """In place of a compiled hash, for requests with a `seed`."""
    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(row)) for row in rows)
    return torch.stack([torch.randint(2**32, columns.shape, generator=one) for one in generators])


def replace(name, function):
    HookRegistry.register(f"sglang.srt.{name}", function, HookType.REPLACE)


def register():
    replace("disaggregation.nixl.transport._mem_kind", lambda device: "DRAM")
    replace("arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer", lambda: True)
    replace("layers.sampler.murmur_hash32", seeded_noise)
    backend = "layers.attention.hybrid_linear_attn_backend.MambaAttnBackendBase"
    replace(f"{backend}._track_mamba_state_decode", checkpoint_while_decoding)
