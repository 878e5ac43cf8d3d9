"""Checks and benchmarks dyn with vLLM on a GPU. It needs only `pip install '.[vllm]'`."""
