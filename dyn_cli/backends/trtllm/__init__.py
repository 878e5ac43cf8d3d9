"""TensorRT-LLM through its `LLM` API, with token ids in and out."""

from argparse import ArgumentParser
from collections.abc import Sequence

from dyn_cli.backends.trtllm.flags import ALIASES, NO_ADAPTERS, SERVER_FLAGS
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor, Preprocessor


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    from dyn_cli.backends.trtllm.settings import probe

    return probe(args)


def _parser() -> ArgumentParser:
    from dyn_cli.backends.trtllm.settings import build_parser

    return build_parser()


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing TensorRT-LLM")
    from dyn_cli.backends.trtllm.start import start

    return start(launch)


def _preprocessor(card: ModelCard) -> Preprocessor:
    from dyn_cli.backends.trtllm.preprocessor import TrtllmPreprocessor

    return TrtllmPreprocessor(card)


def _postprocessor(card: ModelCard) -> Postprocessor:
    from dyn_cli.backends.trtllm.postprocessor import postprocessor

    return postprocessor(card)


BACKEND = Backend(
    name="trtllm",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES) - {"lora"},
        notes={
            "min_tokens": "Stop tokens other than the tokenizer's own may appear before then.",
            "prompt_logprobs": "Such a request shares no cached blocks with others.",
            "priority": "Start dyn with `--set scheduler_config.waiting_queue_policy=priority`.",
            "structured_outputs": "It holds one grammar backend; for `auto`, that is llguidance.",
            "dp_ranks": "`--enable_attention_dp` makes one of each tensor-parallel rank.",
            "lora": NO_ADAPTERS,
        },
    ),
    probe=_probe,
    parser=_parser,
    start=_start,
    preprocessor=_preprocessor,
    postprocessor=_postprocessor,
    requires={"tensorrt_llm": "tensorrt-llm>=1.2.1,<1.5"},
    tested=("1.2", "1.4"),
    oldest_working="1.2.1",
    caveat=(
        "The trtllm backend has not yet run on the real engine, only on a stand-in for "
        "TensorRT-LLM 1.3.0rc29. `dyn verify --backend trtllm` shows whether it works."
    ),
    needs_gpu=lambda version, environ: True,
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
    validate_outputs=False,
    supports_kv_offload=True,
)
