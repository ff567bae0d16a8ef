"""An estimate of whether the weights, and one conversation of the full context, fit in a worker. Pure."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cairn_cli.doctor.needs import Needs
from cairn_cli.doctor.report import CannotTell, Finding, Outcome, size
from cairn_engines.registry import runtime_of
from cairn_prompt import Json

_DEFAULT_SHARE = "0.9"
# What an engine needs on each card for activations and CUDA graphs varies, so less than this is only a warning.
_MARGIN_BYTES = 2 * 2**30
# Settings of caches that the sums below do not describe.
_OTHER_CACHES = re.compile(r"compress_|kv_shared|global_(head|key)|swa_|cross_att|block_configs|attention_chunk")
# Signs that layers differ, which `layer_types` would have to spell out.
_MIXED_LAYERS = re.compile(r"mamba|ssm|hybrid|linear_|attn_(layer|type)|block_type|attention_interval|^sliding_window")


@dataclass(frozen=True)
class ModelFiles:
    weight_bytes: int
    config: Json
    """The language model's part of config.json. Empty if there is none."""


def judge_fit(needs: Needs, model: ModelFiles, device_bytes: float | None) -> Iterator[Finding]:
    """`device_bytes` is the memory of one card or, for a worker with none, of its pod or machine."""
    weights = f"They take {size(model.weight_bytes)}"
    if not device_bytes:
        yield Finding("weights", "unknown", f"{weights}. The memory that a worker would have is not known.")
        return
    cards = needs.gpus * needs.pods_per_worker
    share = _number(needs.flag("--gpu-memory-utilization", "--mem-fraction-static") or _DEFAULT_SHARE) if cards else 1
    budget = max(cards, 1) * device_bytes * share
    weights += f" of {size(budget)}" + (f", which is {share:.0%} of {cards} x {size(device_bytes)}." if cards else ".")
    ranks = max(1, int(_number(needs.flag("--data-parallel-size", "--attn-dp-size") or "1")))
    # Each rank has its own copy of a dense model. How much of a mixture of experts is copied, the files do not say.
    is_mixture = any("expert" in key and value for key, value in model.config.items())
    if model.weight_bytes * (1 if is_mixture else ranks) > budget:
        copies = "" if is_mixture or ranks == 1 else f" Each of {ranks} ranks holds a copy."
        if _may_shrink(needs, model):
            yield Finding("weights", "unknown", f"{weights}{copies} But the engine may convert or offload them.")
        else:
            yield Finding("weights", "failed", f"{weights}{copies} Use more memory, or a smaller quantisation.")
    elif model.weight_bytes * ranks > budget:
        yield Finding("weights", "unknown", f"{weights} Each of {ranks} ranks also copies all but the experts.")
    else:
        yield Finding("weights", "passed", weights)
        yield _judge_context(needs, model, budget / ranks - model.weight_bytes, max(cards // ranks, 1))


def cache_bytes(config: Json, tokens: int, value_bytes: int, tensor: int) -> int:
    """One conversation's KV cache, over all the cards of a rank. Recurrent layers' small, fixed state is left out."""
    given = {key: value for key, value in config.items() if value}
    if config.get("use_sliding_window") is False:
        given.pop("sliding_window", None)
    unknown = [key for key in given if _OTHER_CACHES.search(key)]
    unknown += [key for key in given if _MIXED_LAYERS.search(key) and "layer_types" not in given]
    if unknown:
        raise CannotTell(f"config.json has {unknown[0]}, and such a cache is not understood.")
    try:
        if "kv_lora_rank" in given:  # Latent attention, of which every card has a whole copy.
            latent = (given["kv_lora_rank"] + given["qk_rope_head_dim"]) * value_bytes
            token_bytes = (latent + given.get("index_head_dim", 0)) * tensor
        else:
            heads = given.get("num_key_value_heads") or (1 if "multi_query" in given else given["num_attention_heads"])
            width = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
            token_bytes = 2 * max(heads, tensor) * width * value_bytes  # Each card has at least one head.
        window = min(tokens, given.get("sliding_window", tokens))
        kept = {"full_attention": tokens, "sliding_attention": window, "linear_attention": 0}
        layers = given.get("layer_types") or ["full_attention"] * given["num_hidden_layers"]
        if other := sorted(set(layers) - kept.keys()):
            raise CannotTell(f"config.json has layers of the type {other[0]}, which is not understood.")
        return int(token_bytes * sum(kept[layer] for layer in layers))
    except KeyError as error:
        raise CannotTell(f"config.json has no {error.args[0]}.") from error
    except (TypeError, ValueError) as error:
        raise CannotTell("config.json does not give its layers' sizes as plain numbers.") from error


def _judge_context(needs: Needs, model: ModelFiles, room: float, cards: int) -> Finding:
    left = f"The weights leave {size(room)}."
    length = needs.flag("--max-model-len", "--context-length") or model.config.get("max_position_embeddings")
    value_bytes = 1 if (needs.flag("--kv-cache-dtype") or "").startswith("fp8") else 2
    try:
        if not model.config:
            raise CannotTell("The model has no config.json.")
        if not str(length).isdigit():
            raise CannotTell("The context's length is left to the engine. Set model.contextLength.")
        tokens = int(str(length))
        tensor = min(cards, int(_number(needs.flag("--tensor-parallel-size", "--tp-size") or "1")))
        needed = cache_bytes(model.config, tokens, value_bytes, tensor)
    except CannotTell as error:
        return Finding("context", "unknown", f"{left} {error}")
    detail = f"{left} A conversation of {tokens:,} tokens takes about {size(needed)}, at {8 * value_bytes} bits."
    if needed > room:
        outcome: Outcome = "unknown" if _may_shrink(needs, model) else "failed"
        return Finding("context", outcome, f"{detail} Lower model.contextLength, or use more memory.")
    if needs.gpus and needed > room - cards * _MARGIN_BYTES:
        return Finding("context", "warning", f"{detail} Little is left for the engine's own buffers.")
    return Finding("context", "passed", detail)


def _may_shrink(needs: Needs, model: ModelFiles) -> bool:
    """Whether the weights may take less of the device's memory than their files do."""
    if runtime_of(needs.deployment.spec).loads_gguf:  # The layers that do not fit on a card stay in host memory.
        return needs.gpus > 0
    is_wide = "float32" in (model.config.get("dtype"), model.config.get("torch_dtype"))
    return is_wide or needs.flag("--quantization", "-q", "--cpu-offload-gb") is not None


def _number(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise CannotTell(f"The engine's flags have {text!r} where a number belongs.")
    return float(text)
