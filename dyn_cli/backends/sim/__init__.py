"""The sim backend: a simulated engine without weights, for users' CI and for measuring dyn.

sim has a real scheduler, prefix cache and KV events. Only the model is simulated: it generates
deterministic pseudo-random words, and sleeps for as long as a step would take.
"""

from dyn_cli.backends.common.lazy import lazy
from dyn_cli.core.backend import API_VERSION, Backend
from dyn_cli.core.features import ENGINE_FIELDS, Features

_SUPPORTED_FEATURES = {
    *("min_tokens", "ignore_eos", "logprobs", "prompt_logprobs", "priority", "cache_salt"),
    *("cache_events", "dp_ranks", "speculation_metrics", "structured_outputs"),
    *("allowed_token_ids", "bad_words"),
    *("image", "audio", "video", "embed", "classify", "transcribe"),
    *("runtime_lora", "weight_updates", "sleep"),
}

BACKEND = Backend(
    name="sim",
    api_version=API_VERSION,
    features=Features(
        honoured=_SUPPORTED_FEATURES,
        inert=set(ENGINE_FIELDS) - _SUPPORTED_FEATURES,
        notes={
            **dict.fromkeys(
                ("allowed_token_ids", "bad_words"),
                "The field does not apply to a scripted reply or to structured output.",
            ),
            **dict.fromkeys(
                ("image", "audio", "video"),
                "Every item takes `--media-tokens` tokens, and only audio is decoded.",
            ),
            "sleep": "Start dyn with `--wake-s`.",
            "structured_outputs": "Structured output needs llguidance or xgrammar to be installed.",
            "speculation_metrics": (
                "A request simulates speculative decoding by setting `dyn.sim.tokens_per_step` "
                "above 1. The extra tokens of each step count as draft tokens."
            ),
        },
    ),
    probe=lazy("dyn_cli.backends.sim.arguments:probe"),
    parser=lazy("dyn_cli.backends.sim.arguments:build_parser"),
    start=lazy("dyn_cli.backends.sim.start:start_engine"),
    follow=lazy("dyn_cli.backends.sim.start:follow_leader"),
    aliases={"dp": "data-parallel-size", "tp": "tensor-parallel-size"},
    probe_imports_engine=False,
    validate_outputs=False,
    supports_kv_offload=True,
    gpu_count_flags=(),
)
