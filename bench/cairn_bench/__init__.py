"""Measuring: workloads that run against any OpenAI endpoint."""
