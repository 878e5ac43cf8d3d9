"""The llamacpp backend: GGUF models in llama.cpp's library, under dyn's scheduler and sampler."""

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.core.backend import API_VERSION, Backend, Needless, Refused
from dyn_cli.core.features import ENGINE_FIELDS, Features

XLLAMACPP_VERSION = "2026.10.11549"
"""The release whose C structs `library.py` mirrors. Its last number is llama.cpp's build."""

_CPU_ONLY = Refused("The llamacpp backend runs on the CPU only.", harmless=("0",))

BACKEND = Backend(
    name="llamacpp",
    api_version=API_VERSION,
    features=Features(
        honoured={*ENGINE_FIELDS, "cache_events"},
        notes={"cache_events": "A model with recurrent layers runs without a prefix cache."},
    ),
    probe=lazy("dyn_cli.backends.llamacpp.arguments:probe"),
    parser=lazy("dyn_cli.backends.llamacpp.arguments:build_parser"),
    start=lazy("dyn_cli.backends.llamacpp.start:start_engine"),
    requires={"xllamacpp": f"xllamacpp=={XLLAMACPP_VERSION}", "numpy": "numpy"},
    server_flags={
        "ctx-size": Refused("Set each request's context length with --max-model-len."),
        "parallel": Refused("Set the number of concurrent sequences with --max-num-seqs."),
        "batch-size": Refused("Set the tokens in one step with --max-num-batched-tokens."),
        "n-gpu-layers": _CPU_ONLY,
        "gpu-layers": _CPU_ONLY,
        "mmproj": Refused("The llamacpp backend takes only text."),
        "jinja": Needless("dyn always renders the model's Jinja chat template."),
        "cont-batching": Needless("dyn always batches continuously."),
    },
    probe_imports_engine=False,
    validate_outputs=False,
)
