import sys

import pytest

from tests.support.trtllm import STAND_IN

sys.path.append(str(STAND_IN))  # for the tests that import the adapter themselves


@pytest.fixture
def stable_release(monkeypatch):
    """Give the stand-in the version and the names of TensorRT-LLM 1.2, within this process."""
    import tensorrt_llm
    from tensorrt_llm.llmapi import llm, llm_args, reasoning_parser

    from dyn_cli.backends.trtllm import settings

    class TorchLlmArgs(llm_args.TorchLlmArgs):
        sampler_type: str = "auto"

    factory = reasoning_parser.ReasoningParserFactory
    create = factory.create_reasoning_parser
    monkeypatch.setattr(tensorrt_llm, "__version__", "1.2.1")
    monkeypatch.setattr(llm, "TorchLlmArgs", TorchLlmArgs)
    monkeypatch.setattr(settings, "TorchLlmArgs", TorchLlmArgs)
    monkeypatch.setattr(factory, "parsers", dict.fromkeys(factory.keys()), raising=False)
    monkeypatch.setattr(factory, "create_reasoning_parser", lambda name: create(name))
    monkeypatch.delattr(factory, "keys")
    monkeypatch.delattr(reasoning_parser._ThinkParser, "finish")
    monkeypatch.delattr(llm.LLM, "get_kv_cache_capacity")
    monkeypatch.delattr(llm_args, "TOKENIZER_ALIASES")
