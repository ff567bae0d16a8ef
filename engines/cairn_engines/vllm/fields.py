"""What a caller may not set in a request to vLLM."""

from cairn_engines import reserved

_TENSORS = "a tensor of the wrong shape stops the engine"

RESERVED = reserved.Reserved(
    refused={
        "kv_transfer_params": reserved.OWN_TRANSFER,
        "ec_transfer_params": reserved.OWN_TRANSFER,
        "vllm_xargs": reserved.OWN_EXTENSION,
        "chat_template": reserved.OWN_TEMPLATE,
        "prompt_embeds": _TENSORS,
        "media_io_kwargs": reserved.OWN_PREPROCESSING,
        "mm_processor_kwargs": reserved.OWN_PREPROCESSING,
    },
    dropped={
        "priority": "the router orders the teams' requests",
        "request_id": "it names the request among those of all teams",
        "session_id": "it labels cache blocks among those of all teams",
        "mm_payload": "it is for the render route",
        "return_mm_kwargs": "it is for the render route",
    },
    limits=dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), reserved.MAX_LOGPROBS),
    template_kwargs=reserved.TRANSFORMERS_KWARGS,
    part_types=dict.fromkeys(("prompt_embeds", "image_embeds", "audio_embeds", "video_embeds", "image_pil"), _TENSORS),
    media_ids={"uuid": "the engine would look it up among the media of all teams"},
)
