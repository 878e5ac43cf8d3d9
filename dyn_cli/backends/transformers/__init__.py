"""The embedded engine: transformers' models under dyn's own scheduler, cache and sampler."""

from collections.abc import Sequence

from dyn_cli.backends.transformers.arguments import build_parser, parse
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import ENGINE_FIELDS, Features


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    device = parse(args).device
    on_gpu = device == "cuda"
    if device == "auto" and visible_gpus:
        import torch  # a CPU build cannot use them

        on_gpu = torch.cuda.is_available()
    return Probe(gpus_per_worker=int(on_gpu), gpu_memory_flag="--num-blocks")


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing torch")
    from dyn_cli.backends.transformers.model import start

    return start(launch)


BACKEND = Backend(
    name="transformers",
    api_version=API_VERSION,
    features=Features(honoured={*ENGINE_FIELDS, "cache_events"}),
    probe=_probe,
    parser=build_parser,
    start=_start,
    requires={"transformers": "transformers", "torch": "torch"},
    tested=("5.25", "5.27"),
    takes={"model": "--model", "trust-remote-code": "--trust-remote-code"},
    validate_outputs=False,
    supports_kv_offload=True,
)
