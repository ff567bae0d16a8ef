"""The kernels that SGLang's Qwen3.5 calls on a CPU, in torch. Their names and arguments are SGLang's."""

from itertools import pairwise

import torch
from torch.nn import functional

# SGLang takes the recurrent state at the start of each chunk, and keeps one of those as a checkpoint.
CHUNK = 64


def fused_qk_gemma_rmsnorm_with_gate_cpu(q_and_gate, k, q_weight, k_weight, eps, head_dim, _heads):
    q, gate = q_and_gate.reshape(-1, 2 * head_dim).chunk(2, dim=1)
    q = functional.rms_norm(q, [head_dim], q_weight + 1, eps)
    return q, functional.rms_norm(k.reshape(-1, head_dim), [head_dim], k_weight + 1, eps), gate.contiguous()


def fused_sigmoid_mul_cpu(x, gate):
    x *= torch.sigmoid(gate).reshape_as(x)


def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, _key_heads, value_heads, _key_dim, value_dim):
    qkv, z = qkvz.tensor_split([-value_heads * value_dim], dim=1)
    return qkv, z.unflatten(1, (value_heads, value_dim)), *ba.chunk(2, dim=1)


def causal_conv1d_fn_cpu(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    outputs = []
    for slot, resumes, (start, end) in zip(
        cache_indices, has_initial_state, pairwise(query_start_loc.tolist()), strict=False
    ):
        before = conv_states[slot] if resumes else torch.zeros_like(conv_states[slot])
        inputs = torch.cat([before, x[:, start:end]], dim=1)
        conv_states[slot] = inputs[:, end - start :]
        outputs.append(functional.conv1d(inputs, weight.unsqueeze(1), bias, groups=len(weight)))
    return functional.silu(torch.cat(outputs, dim=1))


def causal_conv1d_update_cpu(x, conv_states, weight, bias, _activation, *, conv_state_indices):
    inputs = torch.cat([conv_states[conv_state_indices], x.unsqueeze(2)], dim=2)
    conv_states[conv_state_indices] = inputs[:, :, 1:]
    return functional.silu((inputs * weight).sum(2) + (0 if bias is None else bias))


def fused_gdn_gating_cpu(log_decay, a, b, dt_bias):
    return -(log_decay.exp() * functional.softplus(a + dt_bias)).unsqueeze(0), torch.sigmoid(b).unsqueeze(0)


def chunk_gated_delta_rule_cpu(*, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    q, k = functional.normalize(q[0], dim=-1) / q.shape[-1] ** 0.5, functional.normalize(k[0], dim=-1)
    outputs, states = [], []
    for slot, (first, last) in zip(initial_state_indices, pairwise(cu_seqlens.tolist()), strict=False):
        for start in range(first, last, CHUNK):
            states.append(initial_state[slot].clone())
            chunk = (part[start : min(start + CHUNK, last)].transpose(0, 1) for part in (q, k, v[0], g[0], beta[0]))
            output, initial_state[slot] = _delta_rule(states[-1], *chunk)
            outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).unsqueeze(0), None, torch.stack(states).unsqueeze(0)


def _delta_rule(state, q, k, v, g, beta):
    """One chunk, as a triangular system. The state is [head, value, key], and the rest start with [head, token]."""
    decay = g.cumsum(1).unsqueeze(2)
    between = (decay - decay.mT).tril().exp().tril()
    beta = beta.unsqueeze(2)
    errors = beta * (v - decay.exp() * (k @ state.mT))
    writes = torch.linalg.solve_triangular(beta * between * (k @ k.mT), errors, upper=False, unitriangular=True)
    output = decay.exp() * (q @ state.mT) + (between * (q @ k.mT)) @ writes
    return output, state * decay[:, -1:].exp() + (writes * (decay[:, -1:] - decay).exp()).mT @ k


def fused_sigmoid_gating_delta_rule_update_cpu(*, a, b, dt_bias, initial_state_source, **rest):
    g, beta = fused_gdn_gating_cpu(rest["A_log"], a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(**rest, g=g, beta=beta, initial_state=initial_state_source)[0]
