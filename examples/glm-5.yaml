# GLM-5 in FP8 on eight B200 cards. It needs about 900 GB.
# From vLLM's recipe zai-org/GLM-5 of 2026-11-04, and untested here. The recipe is verified on H200, not on Blackwell.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: weights
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: glm
spec:
  model:
    source: hf://zai-org/GLM-5-FP8
    contextLength: 202752
    trustRemoteCode: true
    cache: {claimName: weights}
  engine:
    toolCallParser: glm47
    reasoningParser: glm47
    args: [--chat-template-content-format=string]
  accelerator:
    computeCapability: "10.0"
  decode:
    gpus: 8
