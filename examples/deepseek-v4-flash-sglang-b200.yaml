# DeepSeek-V4-Flash on SGLang and eight B200 cards: four prefill, and four decode. This needs RDMA between the pods.
# From SGLang's DeepSeek-V4 recipe as of its release 0.5.18, and untested here.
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
    source: hf://deepseek-ai/DeepSeek-V4-Flash
    contextLength: 393216
    trustRemoteCode: true
    cache: {claimName: weights}
    # SGLang has thinking off by default.
    chatTemplateKwargs: {thinking: true}
  engine:
    type: sglang
    toolCallParser: deepseekv4
    reasoningParser: deepseek-v4
    args:
      - --moe-runner-backend=flashinfer_mxfp4
      - --disable-flashinfer-autotune
      - --swa-full-tokens-ratio=0.1
      - --speculative-algorithm=EAGLE
      - --speculative-num-steps=3
      - --speculative-eagle-topk=1
      - --speculative-num-draft-tokens=4
    # Use your own RDMA device plugin's resource. The pods then run as root with IPC_LOCK, which the baseline and
    # restricted Pod Security levels forbid.
    transfer: {rdmaResource: rdma/ib}
  # With tools declared, this model's template keeps all earlier reasoning, which has made it lose the thread.
  reasoning:
    history: strip
  accelerator:
    computeCapability: "10.0"
  prefill:
    gpus: 4
  decode:
    gpus: 4
