"""The vLLM backend, which runs unmodified vLLM through `AsyncLLM` with token ids in and out.

The launcher imports this module and `flags`, so neither may import vLLM.
"""

from collections.abc import Mapping

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.backends.vllm.flags import ALIASES, PARALLELISM_KINDS, SERVER_FLAGS, read_split_flags
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing vLLM")
    engine: Engine = lazy("dyn_cli.backends.vllm.start:start_engine")(launch)
    return engine


def _needs_gpu(version: str, environ: Mapping[str, str]) -> bool:
    """Return whether this build of vLLM targets a GPU. A version without `+device` is CUDA."""
    device = environ.get("VLLM_TARGET_DEVICE") or version.partition("+")[2] or "cuda"
    return device.startswith(("cu", "rocm"))


BACKEND = Backend(
    name="vllm",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES),
        notes={
            "logit_bias": "A request can bias up to 1024 tokens.",
            "allowed_token_ids": "A request can allow up to 1024 tokens.",
            "priority": (
                "dyn's own queue always honors it. The engine's does so only with "
                "`--scheduling-policy priority`."
            ),
            "runtime_lora": "Start dyn with `--enable-lora`, and a `--max-lora-rank` that fits.",
            "sleep": "Start dyn with `--enable-sleep-mode`.",
            "lora": "Start dyn with `--enable-lora --lora-modules NAME=PATH`.",
        },
    ),
    probe=lazy("dyn_cli.backends.vllm.arguments:probe"),
    parser=lazy("dyn_cli.backends.vllm.arguments:build_parser"),
    start=_start,
    preprocessor=lazy("dyn_cli.backends.vllm.preprocessor:VllmPreprocessor"),
    postprocessor=lazy("dyn_cli.backends.vllm.postprocessor:VllmPostprocessor"),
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
    read_split_flags=read_split_flags,
    follow=lazy("dyn_cli.backends.vllm.start:follow_leader"),
    gpu_count_flags=tuple(f"{kind}-parallel-size" for kind in PARALLELISM_KINDS),
)
