"""Checks and benchmarks of dyn with vLLM on a GPU.

This package must run after `pip install '.[vllm]'` alone. It therefore starts its own servers, and
imports nothing that needs the test dependencies.
"""
