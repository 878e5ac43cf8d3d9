"""Stock vLLM through `AsyncLLM`, with token ids in and out."""

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence

from dyn_cli.backends.vllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Postprocessor, Preprocessor


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    from dyn_cli.backends.vllm.arguments import probe

    return probe(args)


def _parser() -> ArgumentParser:
    from dyn_cli.backends.vllm.arguments import build_parser

    return build_parser()


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing vLLM")
    from dyn_cli.backends.vllm.engine import start

    return start(launch)


def _preprocessor(card: ModelCard) -> Preprocessor:
    from dyn_cli.backends.vllm.preprocessor import VllmPreprocessor

    return VllmPreprocessor(card)


def _postprocessor(card: ModelCard) -> Postprocessor:
    from dyn_cli.backends.vllm.postprocessor import VllmPostprocessor

    return VllmPostprocessor(card)


def _needs_gpu(version: str, environ: Mapping[str, str]) -> bool:
    build = environ.get("VLLM_TARGET_DEVICE") or version.partition("+")[2] or "cuda"
    return build.startswith(("cu", "rocm"))


BACKEND = Backend(
    name="vllm",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES),
        notes={
            "logit_bias": "Up to 1024 tokens.",
            "priority": "Start dyn with `--scheduling-policy priority`.",
            "lora": "`--enable-lora --lora-modules NAME=PATH`.",
        },
    ),
    probe=_probe,
    parser=_parser,
    start=_start,
    preprocessor=_preprocessor,
    postprocessor=_postprocessor,
    requires={"vllm": "vllm", "zmq": "pyzmq"},
    tested=("0.35", "0.36"),
    loads_parser_plugins=True,
    oldest_working="0.34",
    needs_gpu=_needs_gpu,
    takes={
        name: f"--{name}"
        for name in ("model", "tokenizer", "tokenizer-mode", "trust-remote-code", "download-dir")
    },
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
    validate_outputs=False,
    supports_kv_offload=True,
)
