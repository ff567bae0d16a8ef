"""Real vLLM on a CPU that claims to be sm_120. vLLM's own Triton kernels run in the interpreter too."""

import os
from types import SimpleNamespace

# With no device at all, vLLM would put a placeholder in Triton's place.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from transformers import DeepseekV4Config
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor import custom_op
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.models.deepseek_v4.nvidia import model as nvidia_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils import flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype

from cairn_kernels.catalog import PROOFS
from cairn_kernels.plugin.worker import adapter


@pytest.fixture(scope="session")
def flash(tmp_path_factory):
    """DeepSeek-V4-Flash's shapes, but for small experts and one layer of each kind, in a process group of one."""
    folder = tmp_path_factory.mktemp("flash")
    DeepseekV4Config(
        architectures=["DeepseekV4ForCausalLM"],
        num_hidden_layers=3,
        compress_ratios=[0, 4, 128],
        num_hash_layers=1,
        moe_intermediate_size=128,
        topk_method="noaux_tc",
        max_position_embeddings=8192,
    ).save_pretrained(folder)
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16", "max_num_seqs": 8}
    config = EngineArgs(str(folder), max_num_batched_tokens=8192, **options).create_engine_config()
    config.cache_config.block_size, config.cache_config.cache_dtype = 256, "fp8"
    config.kernel_config.enable_jit_warmup = False
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
    return config


@pytest.fixture
def claim(monkeypatch):
    def claim(major, minor=0):
        capability = DeviceCapability(major, minor)
        monkeypatch.setattr(type(current_platform), "get_device_capability", lambda *_, **__: capability)

    return claim


@pytest.fixture
def config(flash, claim, monkeypatch):
    """Whatever a test swaps in is taken out again."""
    claim(12)
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))
    monkeypatch.setattr(flashinfer, "has_flashinfer_sparse_mla_sm120_config", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "Event", object)
    monkeypatch.setattr(custom_op, "op_registry_oot", {})
    for module, name in (nvidia_model, "DeepseekV4FlashInferSM120Attention"), (router_factory, "FusedTopKBiasRouter"):
        monkeypatch.setattr(module, name, getattr(module, name))
    flash.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(flash):
        yield flash


@pytest.fixture
def build_layer(config):
    """A decoder layer of vLLM's model for NVIDIA. Its weights are never written, so they take no memory."""

    def build(index):
        buffer = torch.full((64, 512), 7777, dtype=torch.int32)
        with set_default_torch_dtype(torch.bfloat16):
            return nvidia_model.DeepseekV4DecoderLayer(config, f"model.layers.{index}", buffer)

    return build


@pytest.fixture
def swapped(config):
    for name in PROOFS:
        adapter(name).swap()
