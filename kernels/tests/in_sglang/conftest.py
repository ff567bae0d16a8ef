"""Real SGLang on a CPU that claims to be sm_120. SGLang's own Triton kernels run in the interpreter too."""

import os

os.environ["TRITON_INTERPRET"] = "1"
# As SGLang sets them on sm_120, but for TileLang, whose place its PyTorch reference takes.
os.environ["SGLANG_FP8_PAGED_MQA_LOGITS_TORCH"] = "1"
os.environ["SGLANG_OPT_USE_TOPK_V2"] = "0"
os.environ["SGLANG_SM120_FLASHMLA_BACKEND"] = "torch"

import pytest
import torch
from sglang.kernels.ops.attention import flash_mla_sm120
from sglang.kernels.ops.moe import dsv4
from sglang.srt import distributed
from sglang.srt.configs.deepseek_v4 import DeepSeekV4Config
from sglang.srt.layers.attention import deepseek_v4_backend
from sglang.srt.layers.moe import topk
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2, deepseek_v4
from sglang.srt.runtime_context import get_parallel, override_platform
from sglang.test.kits.attention_unittest.attention_methods import dsv4_attention as kit

RATIOS = [0, 4, 128]
REPLACED = [
    (flash_mla_sm120, "flash_mla_with_kvcache_sm120"),
    (flash_mla_sm120, "flashinfer_dsv4_decode_supports_num_heads"),
    (deepseek_v4, "C4Indexer"),
    (deepseek_v2, "MoEGate"),
    (topk, "biased_topk_jit_kernel_impl"),
    (dsv4, "hash_topk"),
]


@pytest.fixture(autouse=True)
def sm_120(monkeypatch):
    """Whatever a test swaps in is taken out again."""
    for module, name in REPLACED:
        monkeypatch.setattr(module, name, getattr(module, name))
    with override_platform(is_sm120=True), torch.no_grad():
        yield


@pytest.fixture
def stage(monkeypatch):
    """SGLang's attention back end and caches, with its metadata for requests that have `cached` and `new` tokens."""
    pool = kit.DeepSeekV4TokenToKVPool
    monkeypatch.setattr(kit, "DeepSeekV4TokenToKVPool", lambda **sizes: pool(**sizes | {"c4_size": 2048}))
    # The plan for writing the compressed entries comes from a CUDA kernel. Nothing here reads it.
    monkeypatch.setattr(deepseek_v4_backend, "create_paged_compressor_data", lambda *_, **__: None)
    staged = []

    def stage(cached, new=()):
        case = kit.DSV4AttentionCase(
            "", "dsv4", ForwardMode.EXTEND if new else ForwardMode.DECODE, 16, 256, cached, new
        )
        made = kit.build_dsv4_attention_fixture(None, case, device="cpu", swa_size=8192, compression_ratios=RATIOS)
        staged.append(made)
        made.backend.init_forward_metadata(made.forward_batch)
        return made

    yield stage
    for made in reversed(staged):
        made.runner._server_args_override.restore()


@pytest.fixture
def config():
    """DeepSeek-V4-Flash's shapes, but for small experts and one layer of each kind."""
    made = DeepSeekV4Config(
        architectures=["DeepseekV4ForCausalLM"],
        quantization_config={},
        rope_scaling={"type": "yarn", "factor": 2, "original_max_position_embeddings": 2048},
        num_hidden_layers=3,
        compress_ratios=RATIOS,
        kv_source_layer_ids=[],
        index_source_layer_ids=[],
        engram_layer_ids=[],
        engram_num_embeddings=[],
        moe_intermediate_size=128,
        max_position_embeddings=4096,
    )
    made.num_hash_layers, made.head_dim, made.sliding_window = 1, 512, 128
    return made


@pytest.fixture
def build_layer(config, stage, monkeypatch, tmp_path):
    """The attention and the experts of a layer. Their weights are never written, so they take no memory."""
    stage((1,))
    distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
    distributed.initialize_model_parallel(backend="gloo")
    # SGLang has no plain rotary embedding for a CPU.
    monkeypatch.setattr(deepseek_v4, "get_rope_wrapper", lambda **_: None)

    def build(index):
        with set_default_torch_dtype(torch.bfloat16):
            attn = deepseek_v4.MQALayer(config, index)
            return torch.nn.ModuleDict(
                {"attn": attn, "mlp": deepseek_v2.DeepseekV2MoE(config, index, is_deepseek_v4=True)}
            )

    with get_parallel().override(tp_rank=0, moe_tp_rank=0, moe_ep_rank=0, moe_dp_rank=0, pp_rank=0):
        yield build
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
