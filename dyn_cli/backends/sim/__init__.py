"""An engine without weights, for users' CI and for measuring dyn itself."""

from collections.abc import Sequence

from dyn_cli.backends.sim.arguments import build_parser, parse
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch, Probe
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import ENGINE_FIELDS, Features

_HONOURED = {
    *("min_tokens", "ignore_eos", "logprobs", "prompt_logprobs", "priority", "cache_salt"),
    *("cache_events", "dp_ranks", "speculation_metrics", "structured_outputs"),
}


def _probe(args: Sequence[str], visible_gpus: int) -> Probe:
    parsed = parse(args)
    gpus = (parsed.tensor_parallel_size or 0) * parsed.data_parallel_size
    return Probe(
        gpus_per_worker=gpus,
        weights=(),
        gpu_memory_fraction=parsed.gpu_memory_utilization,
        gpu_memory_flag="--gpu-memory-utilization",
    )


def _start(launch: EngineLaunch) -> Engine:
    from dyn_cli.backends.sim.model import start

    return start(launch)


BACKEND = Backend(
    name="sim",
    api_version=API_VERSION,
    features=Features(
        honoured=_HONOURED,
        inert=set(ENGINE_FIELDS) - _HONOURED,
        notes={
            "structured_outputs": "With llguidance or xgrammar installed.",
            "speculation_metrics": "A request's `tokens_per_step` above 1 counts as drafts.",
        },
    ),
    probe=_probe,
    parser=build_parser,
    start=_start,
    aliases={"dp": "data-parallel-size", "tp": "tensor-parallel-size"},
    probe_imports_engine=False,
    validate_outputs=False,
    supports_kv_offload=True,
)
