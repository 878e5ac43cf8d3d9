"""The transformers backend: Hugging Face models under dyn's own scheduler, KV cache and sampler."""

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import ENGINE_FIELDS, Features


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing torch")  # first, because the import takes seconds
    engine: Engine = lazy("dyn_cli.backends.transformers.start:start_engine")(launch)
    return engine


BACKEND = Backend(
    name="transformers",
    api_version=API_VERSION,
    features=Features(
        honoured={
            *ENGINE_FIELDS,
            "cache_events",
            "image",
            "embed",
            "classify",
            "transcribe",
            "runtime_lora",
            "weight_updates",
        },
        notes={
            "image": "Images work with SmolVLM, Idefics 3 and LLaVA models.",
            "weight_updates": "An update needs memory for a second copy of the weights.",
            "embed": "A model with sentence-transformers' `Dense` module is rejected.",
        },
    ),
    probe=lazy("dyn_cli.backends.transformers.arguments:probe"),
    parser=lazy("dyn_cli.backends.transformers.arguments:build_parser"),
    start=_start,
    requires={"transformers": "transformers", "torch": "torch"},
    tested=("5.25", "5.27"),
    takes={"model": "--model", "trust-remote-code": "--trust-remote-code"},
    validate_outputs=False,
    supports_kv_offload=True,
    gpu_count_flags=(),
)
