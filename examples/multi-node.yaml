# One worker across two nodes with two cards each: its pods form a Ray cluster, with a pipeline stage on each node.
# From vLLM's recipe deepseek-ai/DeepSeek-V4-Flash of 2026-09-29, and untested here.
# The recipe has no pipeline stages, and is verified on this card only with eight in one node.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 300Gi}
---
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: flash
spec:
  model:
    source: hf://deepseek-ai/DeepSeek-V4-Flash-0731
    contextLength: 393216
    trustRemoteCode: true
    cache: {claimName: weights}
  engine:
    toolCallParser: deepseek_v4
    reasoningParser: deepseek_v4
    # If start-up hangs over PCIe, add --disable-custom-all-reduce here and NCCL_P2P_DISABLE=1 to env.
    args:
      - --tokenizer-mode=deepseek_v4
      - --kv-cache-dtype=fp8
      - --block-size=256
      - --moe-backend=auto
      - --attention_config.indexer_kv_dtype=fp8
  # With tools declared, this model's template keeps all earlier reasoning, which has made it lose the thread.
  reasoning:
    history: strip
  accelerator:
    family: blackwell
    computeCapability: "12.0"
  decode:
    replicas: 1
    nodes: 2
    gpus: 2
    parallelism: {tensor: 2, pipeline: 2, expert: true}
