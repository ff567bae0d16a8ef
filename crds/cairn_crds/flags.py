"""`args`: which of an engine's flags are the user's, and which must agree between two pools."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from cairn_crds.checks import Check, refuses


def _owned(flags: str, instead: str) -> Check:
    """vLLM takes underscores for hyphens, and a dot before one key of a flag's JSON."""
    return refuses(f"--?({flags.replace('-', '[-_]')})([=.].*)?", f"is refused: {instead}")


# vLLM's and SGLang's. Where the two share a name, it means the same. Both take a flag that is cut short, so an unsafe
# one is known by its start.
Argument = Annotated[
    str,
    Field(max_length=2048),
    refuses(r"--?[a-z][-.\w]* .*", "holds a flag and its value; write --flag=value, or two items"),
    _owned("host|port|uds|(admin-)?api-key|config", "Cairn decides how workers listen; remove it"),
    _owned("model(-path)?|revision|hf-token", "set model.source, model.revision or model.tokenSecretRef instead"),
    _owned("served-model(-name)?", "set model.servedName instead"),
    _owned("max-model(-len)?|ctx-size|context-length", "set model.contextLength instead"),
    _owned("(no-)?trust-remote-code", "set model.trustRemoteCode instead"),
    _owned("chat-template", "set model.chatTemplate instead"),
    _owned("default-chat-template-kwargs", "set model.chatTemplateKwargs instead"),
    _owned("tool-call-parser|enable-auto-tool-choice", "set engine.toolCallParser instead"),
    _owned("reasoning-parser", "set engine.reasoningParser instead"),
    _owned("prefix-match-unit", "set engine.prefixMatchUnit instead"),
    _owned(
        "(tensor|pipeline|expert)(-parallel(-size)?)?|(no-)?enable-expert-parallel|[tpe]p(-size)?",
        "set the pool's parallelism instead",
    ),
    _owned("distributed-executor-backend|nnodes|node-rank|(dist|nccl)-init-addr", "set the pool's nodes instead"),
    _owned(
        "(attention-)?data-parallel[^=]*|dp[a-z]?|(attn-)?dp-size|enable-dp-attention",
        "set the pool's parallelism.data instead",
    ),
    _owned(
        "kv-transfer-config|disaggregation-(mode|bootstrap-port)",
        "Cairn sets up KV transfers; add spec.prefill instead, and see engine.transfer",
    ),
    _owned(
        "kv-offloading[^=]*|enable-hierarchical-cache|hicache-size",
        "Cairn sets up offload, beside NIXL; set checkpoints.capacityPerWorker instead",
    ),
    _owned(
        "(no-)?enable-(prefix-caching|prompt-tokens-details|scale-out|tokenizer-info-endpoint|cache-report|metrics)"
        "|disable-r(a(d[^=]*)?)?",
        "Cairn always turns it on; remove it",
    ),
    _owned("disable-log-stats", "the routers read the engine's load from its metrics; remove it"),
    _owned("worker-cls", "Cairn picks the class, for engine.kernels; remove it"),
    _owned("shutdown-timeout", "set rollout.drainTimeout instead"),
    _owned("enable-cus(t(om?)?)?|enable-custom-(l[^=]*)?", "it runs code that comes in a request; remove it"),
    _owned("allow-a(u[^=]*)?", "it would cut a long prompt in silence; remove it"),
]
Arguments = Annotated[list[Argument], Field(max_length=64)]

LLAMACPP_ARGUMENTS = r"((--parallel|-np|--threads|-t)[=\n][1-9]\d*\n|(--(n-)?gpu-layers|-ngl)[=\n]-?\d+\n)*"
"""Matches a whole list of arguments, each followed by a newline."""

# These search what `joined` gives.
KV_LAYOUT = r"--(?:kv-cache-dtype|dtype|block-size|page-size|spec(?:ulative)?-[^=]*|disaggregation-transfer-\w+)=[^=]*"
NIXL_LAYOUT = (
    r"--(?:no-)?(?:en|dis)able-hybrid-kv-cache-manager|(?:-sc\b[^=]*|(?:-ac|--attention-config)(?:\.backend)?"
    r"|--attention-backend|--[-.a-z]{1,40}-(?:kv|cache)-dtype)=[^=]*"
)
"""What vLLM's handshake compares besides. SGLang's pools may differ in their attention back ends."""
TURNED_OFF = r"--disable-(?:prefix|prompt-tokens|scale|tokenizer-i|expert|auto-t)"
"""vLLM has a --disable form of each --enable flag that Cairn passes."""
MEMORY_SHARE = r"--(?:(?:gpu|device)-memory-utilization|mem-fraction-static|max-total-tokens)"
BLOCK_SIZE = r"--block-size=\d{1,9}"


def joined(arguments: Iterable[str]) -> str:
    """One text, in which a flag and its value read the same whether they were one item or two."""
    return "=".join(arguments).replace("_", "-")


def cel_joined(section: str) -> str:
    return f"(has(self.{section}.args) ? self.{section}.args.join('=').replace('_', '-') : '')"


def block_size(*lists: Iterable[str]) -> int | None:
    """From the first list that has vLLM's flag."""
    found = re.search(BLOCK_SIZE, "=".join(map(joined, lists)))
    return int(found[0].partition("=")[2]) if found else None
