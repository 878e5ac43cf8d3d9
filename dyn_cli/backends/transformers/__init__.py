"""The embedded engine: transformers' models under dyn's own scheduler, cache and sampler."""

from collections.abc import Sequence

from dyn_cli.backends import transformers_processing
from dyn_cli.backends.transformers.arguments import parse
from dyn_cli.core.backend import Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    device = parse(args).device
    if device == "auto" and visible_gpus:
        import torch  # a CPU build cannot use them

        return Probe(gpus_per_worker=int(torch.cuda.is_available()))
    return Probe(gpus_per_worker=int(device == "cuda"))


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing torch")
    from dyn_cli.backends.transformers.model import start

    return start(launch)


BACKEND = Backend(
    name="transformers",
    probe=_probe,
    start=_start,
    preprocessor=transformers_processing.preprocessor,
    postprocessor=transformers_processing.postprocessor,
    processors_require=transformers_processing.REQUIRES,
    requires={"transformers": "transformers", "torch": "torch"},
    takes=("model", "trust-remote-code"),
)
