"""The SGLang backend, which runs unmodified SGLang through its `Engine` with token ids in and out.

The launcher imports this module and `flags`, so neither may import SGLang.
"""

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.backends.common.sampling import LOGIT_BIAS_NOTES
from dyn_cli.backends.sglang.flags import ALIASES, PARALLEL_SIZES, SERVER_FLAGS, read_split_flags
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing SGLang")
    engine: Engine = lazy("dyn_cli.backends.sglang.start:start_engine")(launch)
    return engine


BACKEND = Backend(
    name="sglang",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES) - {"transcribe"},
        notes={
            **LOGIT_BIAS_NOTES,
            "seed": "Before SGLang 1.0, start dyn with `--enable-deterministic-inference`.",
            "min_p": "SGLang does not support `min_p` with speculative decoding.",
            "repetition_penalty": (
                "The penalty can be at most 2, and counts generated tokens but not prompt tokens."
            ),
            "logprobs": "Logprobs include the effect of `logit_bias` and the penalties.",
            "priority": (
                "dyn's own queue always honors it. The engine's does so only with "
                "`--enable-priority-scheduling`."
            ),
            "structured_outputs": (
                "SGLang loads only one grammar backend. With `auto`, dyn picks llguidance."
            ),
            "embed": (
                "SGLang pools by the first or the last token, so dyn rejects models with mean "
                "pooling."
            ),
            "runtime_lora": (
                "Start dyn with `--enable-lora`, `--max-lora-rank` and `--lora-target-modules`."
            ),
            "sleep": "Start dyn with `--enable-memory-saver --enable-weights-cpu-backup`.",
            "lora": "Start dyn with `--lora-paths NAME=PATH`.",
            "speculation_metrics": (
                "Only requests that SGLang finishes itself are counted, not those that dyn aborts."
            ),
        },
    ),
    probe=lazy("dyn_cli.backends.sglang.arguments:probe"),
    parser=lazy("dyn_cli.backends.sglang.arguments:build_parser"),
    start=_start,
    preprocessor=lazy("dyn_cli.backends.sglang.preprocessor:SglangPreprocessor"),
    postprocessor=lazy("dyn_cli.backends.sglang.postprocessor:build_postprocessor"),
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
    uses_dyn_host_tier=False,
    read_split_flags=read_split_flags,
    follow=lazy("dyn_cli.backends.sglang.start:follow_leader"),
    gpu_count_flags=tuple(name.replace("_", "-") for name in PARALLEL_SIZES),
)
