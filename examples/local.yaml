# A small real model on the CPU, for `make up` and for a cluster with no GPU.
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: smollm2
spec:
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    contextLength: 8192
  engine:
    type: llamacpp
  prefill:
    replicas: 1
  decode:
    replicas: 2
