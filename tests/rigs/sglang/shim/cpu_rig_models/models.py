"""Named in SGLANG_EXTERNAL_MODEL_PACKAGE, so that SGLang imports these of its architectures and not all."""

from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.qwen3_5_text import Qwen3_5ForCausalLM

EntryClass = [LlamaForCausalLM, Qwen3_5ForCausalLM]
