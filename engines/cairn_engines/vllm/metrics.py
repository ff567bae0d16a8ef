"""What a vLLM server says of itself at /metrics. Pure."""

import re
from collections import defaultdict

import msgspec

from cairn_engines.client import TooLarge
from cairn_engines.wire import MAX_MATCH_UNIT, Count, within_bounds

# The page is mostly histograms, and every router reads it every second, so only these lines are parsed.
_SAMPLE = re.compile(
    r"^(?:vllm:)?(process_start_time_seconds|(?:cache|kv_offload)_config_info|kv_cache_usage_perc"
    r"|num_requests_(?:running|waiting)"
    r"|nixl_xfer_time_seconds_(?:sum|count)|nixl_num_kv_expired_reqs_total|(?:prompt|generation)_tokens_total"
    r"|prompt_tokens_by_source_total)"
    r"(\{.*\})? (\S+)$",
    re.MULTILINE,
)
# A server has about 15 for each rank.
_MAX_SAMPLES = 16_384
# `block_size` is that of the smallest kind of cache, which may be far finer than a match.
_UNIT_LABELS = ("cache_hit_alignment_tokens", "prefix_match_unit", "effective_attention_block_size", "block_size")
_SIZE_LABEL = re.compile(rf'[{{,]((?:cpu_)?kv_cache_size_tokens|{"|".join(_UNIT_LABELS)})="(\d+)"')
_DEFAULT_BLOCK_TOKENS = 16
_SOURCE_LABEL = re.compile(r'[{,]source="(local_compute|external_kv_transfer)"')
_RANK_LABEL = re.compile(r'[{,]engine="(\d{1,3})"')


class Metrics(msgspec.Struct, frozen=True):
    started: str = ""
    """Nothing, from a server with several API processes."""
    unit: int = _DEFAULT_BLOCK_TOKENS
    """Its prefix cache matches in steps of this many tokens."""
    running: Count = 0
    waiting: Count = 0
    computed_tokens: float = 0
    written_tokens: Count = 0
    cache_use: float = 0
    cache_tokens: Count | None = None
    offload_tokens: Count = 0
    has_nixl: bool = False
    transfers: float = 0
    """One for each GPU that takes part."""
    transfer_s: float = 0
    expired_handles: float = 0

    @property
    def progress(self) -> object:
        """A long prefill counts no tokens until it ends, but it fills the cache."""
        return self.started, self.computed_tokens, self.cache_use

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def free_tokens(self) -> int | None:
        """Blocks that only hold a finished request's prefix count as free."""
        return None if self.cache_tokens is None else round(self.cache_tokens * max(0, 1 - self.cache_use))

    @property
    def kept_tokens(self) -> int | None:
        """Host memory has a copy of what the GPU has, so the two do not add up."""
        return self.cache_tokens and max(self.cache_tokens, self.offload_tokens)

    def aligned(self, tokens: int) -> int:
        return max(0, tokens) // self.unit * self.unit


class MetricsPage:
    """One reading, for all of a server's data-parallel ranks. Samples of no rank count for each."""

    def __init__(self, text: str) -> None:
        self._totals: defaultdict[int | None, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._sizes: defaultdict[int | None, dict[str, int]] = defaultdict(dict)
        for number, sample in enumerate(_SAMPLE.finditer(text)):
            if number == _MAX_SAMPLES:
                raise TooLarge("Its metrics page", _MAX_SAMPLES, "samples that Cairn reads")
            name, labels, value = sample.groups("")
            rank = int(found[1]) if (found := _RANK_LABEL.search(labels)) else None
            self._totals[rank][source[1] if (source := _SOURCE_LABEL.search(labels)) else name] += float(value)
            if name.endswith("_config_info"):
                self._sizes[rank] |= {label: int(size) for label, size in dict(_SIZE_LABEL.findall(labels)).items()}

    @property
    def ranks(self) -> int:
        """Those that a request can name. A server that has only some of them balances for itself."""
        ranks = {rank for rank, totals in self._totals.items() if "num_requests_running" in totals}
        return len(ranks) if ranks == set(range(len(ranks))) and ranks else 1

    def of(self, rank: int | None = None) -> Metrics:
        """With no rank, those of the whole server."""
        totals: defaultdict[str, float] = defaultdict(float)
        sizes: dict[str, int] = {}
        for one in list(self._totals) if rank is None else (None, rank):
            sizes |= self._sizes[one]
            for name, value in self._totals[one].items():
                totals[name] += value
        # With no prefix cache, a recurrent model's block is its whole context.
        units = (sizes[name] for name in _UNIT_LABELS if 0 < sizes.get(name, 0) <= MAX_MATCH_UNIT)
        offload_tokens = sizes.get("cpu_kv_cache_size_tokens", 0)
        # Loads from host memory count as transfers too, and take no new room there.
        received = 0 if offload_tokens else totals["external_kv_transfer"]
        metrics = Metrics(
            has_nixl="nixl_xfer_time_seconds_count" in totals,
            started=str(totals["process_start_time_seconds"] or ""),
            unit=next(units, _DEFAULT_BLOCK_TOKENS),
            running=round(totals["num_requests_running"]),
            waiting=round(totals["num_requests_waiting"]),
            computed_tokens=totals["prompt_tokens_total"] + totals["generation_tokens_total"],
            written_tokens=round(totals["local_compute"] + received + totals["generation_tokens_total"]),
            cache_use=totals["kv_cache_usage_perc"],
            cache_tokens=sizes.get("kv_cache_size_tokens"),
            offload_tokens=offload_tokens,
            transfers=totals["nixl_xfer_time_seconds_count"],
            transfer_s=totals["nixl_xfer_time_seconds_sum"],
            expired_handles=totals["nixl_num_kv_expired_reqs_total"],
        )
        return within_bounds(metrics)
