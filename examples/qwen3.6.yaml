# Qwen3.6 27B on one Blackwell card. The weights take 33 GB. The flags are from vLLM's recipes, and untested here.
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    source: hf://Qwen/Qwen3.6-27B-FP8
    contextLength: 262144
  engine:
    toolCallParser: qwen3_coder
    reasoningParser: qwen3
    prefixMatchUnit: 32
    env:
      - {name: VLLM_USE_DEEP_GEMM, value: "0"}
  decode:
    replicas: 1
    gpus: 1
