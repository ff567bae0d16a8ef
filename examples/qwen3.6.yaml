# Qwen3.6 27B on one RTX PRO 6000 or B200. The weights take 33 GB.
# From vLLM's recipe Qwen/Qwen3.6-27B of 2026-11-17, and untested here.
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    source: hf://Qwen/Qwen3.6-27B-FP8
    contextLength: 262144
    trustRemoteCode: true
  engine:
    toolCallParser: qwen3_coder
    reasoningParser: qwen3
    prefixMatchUnit: 32
    # Each running request takes a block for its recurrent state, and there are fewer than vLLM's default of 1024.
    args: [--max-num-seqs=512]
    env:
      - {name: VLLM_USE_DEEP_GEMM, value: "0"}
  decode:
    replicas: 1
    gpus: 1
