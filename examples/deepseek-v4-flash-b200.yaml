# DeepSeek-V4-Flash on four B200 cards, as four ranks of data-parallel attention with the experts spread over them.
# From vLLM's recipe deepseek-ai/DeepSeek-V4-Flash of 2026-09-29, and untested here.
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
    args:
      - --tokenizer-mode=deepseek_v4
      - --kv-cache-dtype=fp8
      - --block-size=256
      - --moe-backend=deep_gemm_mega_moe
      - --attention_config.indexer_kv_dtype=mxfp4
      - '--compilation-config={"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}'
  # With tools declared, this model's template keeps all earlier reasoning, which has made it lose the thread.
  reasoning:
    history: strip
  accelerator:
    computeCapability: "10.0"
  decode:
    gpus: 4
    parallelism: {data: 4, expert: true}
