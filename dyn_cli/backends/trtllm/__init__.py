"""The TensorRT-LLM backend, which runs the engine through its `LLM` API with token ids in and out.

The launcher imports this module and `flags`, so neither may import TensorRT-LLM.
"""

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.backends.common.sampling import LOGIT_BIAS_NOTES
from dyn_cli.backends.trtllm.flags import ALIASES, NO_ADAPTERS, PARALLEL_SIZES, SERVER_FLAGS
from dyn_cli.core.backend import API_VERSION, Backend, EngineLaunch
from dyn_cli.core.engine import Engine
from dyn_cli.core.features import FEATURES, Features
from dyn_cli.core.kv_transfer import SplitFlags


def _start(launch: EngineLaunch) -> Engine:
    launch.announce("importing TensorRT-LLM")
    engine: Engine = lazy("dyn_cli.backends.trtllm.start:start_engine")(launch)
    return engine


BACKEND = Backend(
    name="trtllm",
    api_version=API_VERSION,
    features=Features(
        honoured=set(FEATURES)
        - {
            "lora",
            "audio",
            "video",
            "embed",
            "classify",
            "transcribe",
            "runtime_lora",
            "weight_updates",
            "sleep",
        },
        notes={
            **LOGIT_BIAS_NOTES,
            "min_tokens": (
                "Only the tokenizer's end token is suppressed. Other stop tokens may come earlier."
            ),
            "prompt_logprobs": "A request with `prompt_logprobs` does not use the prefix cache.",
            "priority": (
                "dyn's own queue always honors it. The engine's does so only with "
                "`--set scheduler_config.waiting_queue_policy=priority`."
            ),
            "structured_outputs": (
                "TensorRT-LLM loads only one grammar backend. With `auto`, dyn picks llguidance."
            ),
            "dp_ranks": (
                "With `--enable_attention_dp`, each tensor-parallel rank is a data-parallel rank."
            ),
            "image": "A conversation shares its prefix only with those that have the same images.",
            "lora": NO_ADAPTERS,
        },
    ),
    probe=lazy("dyn_cli.backends.trtllm.settings:probe"),
    parser=lazy("dyn_cli.backends.trtllm.settings:build_parser"),
    start=_start,
    preprocessor=lazy("dyn_cli.backends.trtllm.preprocessor:TrtllmPreprocessor"),
    postprocessor=lazy("dyn_cli.backends.trtllm.postprocessor:build_postprocessor"),
    requires={"tensorrt_llm": "tensorrt-llm>=1.2.1,<1.5"},
    tested=("1.2", "1.4"),
    oldest_working="1.2.1",
    caveat=(
        "The trtllm backend has not yet run on the real engine, only on a stand-in for "
        "TensorRT-LLM 1.3.0rc29. `dyn verify --backend trtllm` shows whether it works."
    ),
    needs_gpu=lambda version, environ: True,
    aliases=ALIASES,
    server_flags=SERVER_FLAGS,
    validate_outputs=False,
    supports_kv_offload=True,
    read_split_flags=lambda flags: SplitFlags(has_own_transport=True),
    gpu_count_flags=tuple(name.replace("_", "-") for name in PARALLEL_SIZES),
)
