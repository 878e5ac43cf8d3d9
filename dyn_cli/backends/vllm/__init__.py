"""Stock vLLM through `AsyncLLM`, with token ids in and out."""

from collections.abc import Sequence

from dyn_cli.backends.vllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.core.backend import Backend, EngineLaunch, Probe
from dyn_cli.core.card import ModelCard
from dyn_cli.core.engine import Engine
from dyn_cli.core.processing import Postprocessor, Preprocessor


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    from dyn_cli.backends.vllm.arguments import probe

    return probe(args)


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


BACKEND = Backend(
    name="vllm",
    probe=_probe,
    start=_start,
    preprocessor=_preprocessor,
    postprocessor=_postprocessor,
    has_parsers=True,
    requires={"vllm": "vllm", "zmq": "pyzmq"},
    takes=("model", "tokenizer", "tokenizer-mode", "trust-remote-code", "download-dir"),
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
)
