# DeepSeek-V4-Flash on SGLang and eight RTX PRO 6000 cards: two prefill and two decode workers, of two cards each.
# From SGLang's DeepSeek-V4 recipe as of its release 0.5.18, and untested here. The recipe verifies one such worker
# on this card, and no pair. This needs RDMA between the pods: without it, remove `prefill` and `transfer`.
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
      - --mem-fraction-static=0.92
      - --cuda-graph-max-bs-decode=32
    # Use your own RDMA device plugin's resource. The pods then run as root with IPC_LOCK, which the baseline and
    # restricted Pod Security levels forbid.
    transfer: {rdmaResource: rdma/ib}
  # With tools declared, this model's template keeps all earlier reasoning, which has made it lose the thread.
  reasoning:
    history: strip
  accelerator:
    computeCapability: "12.0"
  prefill:
    replicas: 2
    gpus: 2
  decode:
    replicas: 2
    gpus: 2
  # With no spare cards, a rollout has to stop one worker of each pool to start the next.
  rollout:
    maxUnavailable: 1
