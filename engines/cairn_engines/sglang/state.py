"""What a SGLang server says of itself. Pure."""

from typing import Annotated, Literal

import msgspec

from cairn_engines.releases import Supported
from cairn_engines.wire import Count, Text

SUPPORTED = Supported("SGLang", (1, 0), (1, 0))

_Ranks = Annotated[int, msgspec.Meta(ge=1, le=256)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=10**6)]


class Settings(msgspec.Struct, frozen=True):
    """Of /server_info."""

    version: Text = ""
    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    disaggregation_bootstrap_port: int | None = None
    tool_call_parser: Text | None = None
    dp_size: _Ranks = 1
    attn_dp_size: _Ranks = 1
    max_req_len: Count = 0
    """Of a prompt with its reply."""
    max_req_input_len: Count = 0
    enable_hierarchical_cache: bool = False
    hicache_ratio: _Amount | None = None
    hicache_size: _Amount = 0
    tokenizer_worker_num: _Ranks = 1
    """Its HTTP processes."""
    startup_time: msgspec.Raw = msgspec.Raw()
    """How long each step of its start took, which no two starts share."""

    @property
    def ranks(self) -> int:
        return max(self.dp_size, self.attn_dp_size)

    def within(self, other: "Settings") -> "Settings":
        """With the lengths that both halves of a pair take. Each server's KV cache limits its own."""
        lengths = {
            name: min(getattr(self, name), getattr(other, name)) for name in ("max_req_len", "max_req_input_len")
        }
        return msgspec.structs.replace(self, **lengths)


class _Memory(msgspec.Struct, frozen=True):
    kv_cache_gb: Annotated[float, msgspec.Meta(ge=0)] = 0


class RankLoad(msgspec.Struct, frozen=True):
    dp_rank: int = 0
    timestamp: float = 0
    """When its scheduler last came round its loop."""
    num_running_reqs: Count = 0
    num_waiting_reqs: Count = 0
    num_unreceived_reqs: Count = 0
    num_used_tokens: Count = 0
    max_total_num_tokens: Count = 0
    total_prefill_uncached_tokens: Count = 0
    memory: _Memory = _Memory()

    @property
    def busy(self) -> bool:
        return bool(self.num_running_reqs or self.num_waiting_reqs or self.num_unreceived_reqs)

    @property
    def used_share(self) -> float:
        used = min(1, self.num_used_tokens / max(1, self.max_total_num_tokens))
        return used * (1 + min(1, self.num_waiting_reqs / max(1, self.num_running_reqs)))

    def kept_tokens(self, settings: Settings) -> int:
        """Host memory has a copy of what the GPU has, so the two do not add up."""
        ratio = settings.hicache_ratio or 1
        if settings.hicache_size:
            ratio = settings.hicache_size * 10**9 / 2**30 / max(self.memory.kv_cache_gb, 0.001)
        return min(2**62, int(self.max_total_num_tokens * max(1, ratio * settings.enable_hierarchical_cache)))


class Loads(msgspec.Struct):
    """/v1/loads, which unlike the gauges is up to date after each step."""

    process_start_time: float
    loads: list[RankLoad]
