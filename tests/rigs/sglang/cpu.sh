# All that differs when SGLang runs on a CPU: its variables, and in ON_A_CPU its flags.
export PYTHONPATH=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/shim${PYTHONPATH:+:$PYTHONPATH}
export SGLANG_EXTERNAL_MODEL_PACKAGE=cpu_rig_models SGLANG_USE_CPU_ENGINE=1 SGLANG_MAMBA_CONV_DTYPE=float32
export TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false HF_HUB_OFFLINE=1
export GLOO_SOCKET_IFNAME=lo UCX_TLS=tcp
# Each of NIXL's own threads would poll without pause.
export SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS='{"num_threads": "0"}'

# By default, a decode server puts retracted requests in memory that it pins through CUDA.
ON_A_CPU=(--model-type llm --device cpu --attention-backend torch_native --dtype float32 --max-total-tokens 32768
  --max-running-requests 16 --sleep-on-idle --disaggregation-decode-retraction-backup cpu_tensor)
