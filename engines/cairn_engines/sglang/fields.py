"""What a caller may not set in a request to SGLang 1.0.1."""

from cairn_engines import reserved

_PLACEMENT = "the router alone places a request"
_INTERNALS = "the engine's inner state is not part of a reply"
_TILES = dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch"), reserved.OWN_PREPROCESSING)
_SIZES = ("fps", "max_frames", "max_image_tokens", "max_long_side_pixel", "max_tokens_per_frame")

RESERVED = reserved.Reserved(
    refused={
        "input_ids": reserved.OWN_PROMPT,
        "session_params": reserved.OWN_PROMPT,
        "lora_path": reserved.OWN_ADAPTER,
        "bootstrap_host": reserved.OWN_TRANSFER,
        "bootstrap_port": reserved.OWN_TRANSFER,
        "bootstrap_room": reserved.OWN_TRANSFER,
        "routed_dp_rank": _PLACEMENT,
        "disagg_prefill_dp_rank": _PLACEMENT,
        "rid": "it names the request among those of all teams. The header x-request-id has the router's name for it",
        "extra_key": "use `cache_salt` to separate caches",
        "custom_logit_processor": reserved.OWN_EXTENSION,
        "custom_params": reserved.OWN_EXTENSION,
        "stop_regex": "a slow pattern would hold up the requests of all teams. Use `stop`",
        "mm_processor_kwargs": reserved.OWN_PREPROCESSING,
        "images_config": reserved.OWN_PREPROCESSING,
        "video_config": reserved.OWN_PREPROCESSING,
        "doc_split_options": reserved.OWN_PREPROCESSING,
        "use_audio_in_video": reserved.OWN_PREPROCESSING,
        **_TILES,
        "return_hidden_states": _INTERNALS,
        "return_routed_experts": _INTERNALS,
        "return_meta_info": _INTERNALS,
        "return_sampling_mask": _INTERNALS,
    },
    dropped={
        "priority": "the router orders the teams' requests",
        "session_id": "it names cache entries among those of all teams",
        "custom_labels": "each value would add a series to the engine's metrics",
    },
    limits=dict.fromkeys(("logprobs", "top_logprobs"), reserved.MAX_LOGPROBS),
    template_kwargs=reserved.TRANSFORMERS_KWARGS
    | {"spaces_between_special_tokens": "the engine takes it unchecked, and a wrong value stops it"},
    media_settings=_TILES | dict.fromkeys(_SIZES, reserved.OWN_PREPROCESSING),
    media_ids={"content_hash": "the engine would look it up among the media of all teams"},
)
