"""Imports TensorRT-LLM's KV connector base classes from wherever the release keeps them."""

try:
    from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector
except ImportError:  # 1.2 has no `connectors` package
    from tensorrt_llm._torch.pyexecutor import kv_cache_connector

__all__ = ["kv_cache_connector"]
