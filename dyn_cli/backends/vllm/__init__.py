"""Stock vLLM through `AsyncLLM`, with token ids in and out."""

from collections.abc import Sequence

from dyn_cli.backends.vllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.core.backend import Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    from dyn_cli.backends.vllm.arguments import probe

    return probe(args)


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing vLLM")
    from dyn_cli.backends.vllm.engine import start

    return start(launch)


BACKEND = Backend(
    name="vllm",
    probe=_probe,
    start=_start,
    requires={"vllm": "vllm", "zmq": "pyzmq"},
    takes=("model", "tokenizer", "trust-remote-code", "download-dir"),
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
)
