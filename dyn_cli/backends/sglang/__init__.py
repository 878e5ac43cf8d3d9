"""Stock SGLang through its `Engine`, with token ids in and out."""

from argparse import ArgumentParser
from collections.abc import Sequence

from dyn_cli.backends.sglang.flags import ALIASES, SERVER_FLAGS
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor, Preprocessor


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    from dyn_cli.backends.sglang.arguments import probe

    return probe(args, visible_gpus)


def _parser() -> ArgumentParser:
    from dyn_cli.backends.sglang.arguments import build_parser

    return build_parser()


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing SGLang")
    from dyn_cli.backends.sglang.start import start

    return start(launch)


def _preprocessor(card: ModelCard) -> Preprocessor:
    from dyn_cli.backends.sglang.preprocessor import SglangPreprocessor

    return SglangPreprocessor(card)


def _postprocessor(card: ModelCard) -> Postprocessor:
    from dyn_cli.backends.sglang.postprocessor import postprocessor

    return postprocessor(card)


BACKEND = Backend(
    name="sglang",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES),
        notes={
            "seed": "Before SGLang 1.0, start dyn with `--enable-deterministic-inference`.",
            "min_p": "Not with speculative decoding.",
            "repetition_penalty": "Up to 2. It counts the answer's tokens, and not the prompt's.",
            "logprobs": "They include the effect of `logit_bias` and the penalties.",
            "priority": "Start dyn with `--enable-priority-scheduling`.",
            "structured_outputs": "It holds one grammar backend; for `auto`, that is llguidance.",
            "lora": "`--lora-paths NAME=PATH`.",
            "speculation_metrics": "Of the requests that SGLang itself ends.",
        },
    ),
    probe=_probe,
    parser=_parser,
    start=_start,
    preprocessor=_preprocessor,
    postprocessor=_postprocessor,
    requires={"sglang": "sglang", "zmq": "pyzmq"},
    tested=("0.5.23", "1.0"),
    oldest_working="0.5.23",
    needs_gpu=lambda version, environ: environ.get("SGLANG_USE_CPU_ENGINE") != "1",
    takes={
        "model": "--model-path",
        "tokenizer": "--tokenizer-path",
        "tokenizer-mode": "--tokenizer-mode",
        "trust-remote-code": "--trust-remote-code",
        "download-dir": "--download-dir",
    },
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
    validate_outputs=False,
    supports_kv_offload=True,
)
