"""Triton kernels for DeepSeek-V4-Flash. It imports nothing: vLLM would swallow a failure here."""
