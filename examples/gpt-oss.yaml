# gpt-oss 120B on one B200. From vLLM's recipe openai/gpt-oss-120b of 2026-09-22, and untested here.
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: gpt-oss
spec:
  model:
    source: hf://openai/gpt-oss-120b
    contextLength: 131072
  engine:
    toolCallParser: openai
    reasoningParser: openai_gptoss
    args:
      - --quantization-config.moe.activation=mxfp8
      # Not in the recipe. The model knows three efforts, and vLLM would refuse the others that clients send.
      - '--reasoning-effort-map={"none":"low","minimal":"low","xhigh":"high","max":"high"}'
  accelerator:
    computeCapability: "10.0"
