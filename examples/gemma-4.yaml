# Gemma 4 31B on one B200. It needs about 75 GB.
# From vLLM's recipe Google/gemma-4-31B-it of 2026-09-09, and untested here. The recipe is not verified on Blackwell.
# It also swaps in vLLM's examples/tool_chat_template_gemma4.jinja: for that, put the file's text in model.chatTemplate.
apiVersion: serving.cairn.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: gemma
spec:
  model:
    source: hf://google/gemma-4-31B-it
    contextLength: 262144
  engine:
    toolCallParser: gemma4
    reasoningParser: gemma4
  accelerator:
    computeCapability: "10.0"
