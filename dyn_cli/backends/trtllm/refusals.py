"""Lists the request fields that a running TensorRT-LLM would ignore or answer wrongly."""

from typing import Any

import tensorrt_llm

from dyn_cli.backends.trtllm import BACKEND
from dyn_cli.backends.trtllm.release import UPGRADE, is_limited_release

_IGNORED_BY_TORCH_SAMPLER = (
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_p",
    "seed",
)
_CPP_SAMPLER = "TRTLLMSampler"


def refused_fields(llm_args: Any) -> dict[str, str]:
    """Map each request field that dyn must reject to its cause and fix."""
    refusals = _refused_by_limited_release(llm_args) if is_limited_release() else {}
    policy = getattr(llm_args.scheduler_config, "waiting_queue_policy", None)
    if policy is None:
        refusals["priority"] = _explain("has no priority queue")
    elif getattr(policy, "value", policy) != "priority":
        # With any other policy, the engine accepts a priority and ignores it.
        refusals["priority"] = BACKEND.features.notes["priority"]
    return refusals


def _refused_by_limited_release(llm_args: Any) -> dict[str, str]:
    refusals = {
        "logprobs": _explain("can leave the sampled token out of its logprobs"),
        "prompt_logprobs": _explain("scores only the likeliest tokens, not the prompt's own"),
        # The sampler also counts the prompt towards the minimum.
        "min_tokens": _explain("does not reliably hold off the end-of-sequence token"),
    }
    if llm_args.kv_cache_config.enable_block_reuse:
        # The router would offer salted blocks to requests that cannot reuse them.
        refusals["cache_salt"] = _explain(
            "leaves the salt out of its KV cache events",
            setting="kv_cache_config.enable_block_reuse=false",
        )
    # Speculative decoding can bring a sampler of its own, whatever `sampler_type` says.
    can_choose_sampler = hasattr(llm_args, "sampler_type") and llm_args.speculative_config is None
    if not (can_choose_sampler and llm_args.sampler_type == _CPP_SAMPLER):
        setting = f"sampler_type={_CPP_SAMPLER}" if can_choose_sampler else None
        for name in _IGNORED_BY_TORCH_SAMPLER:
            refusals[name] = _explain(f"ignores {name} in its default sampler", setting=setting)
    return refusals


def _explain(cause: str, *, setting: str | None = None) -> str:
    alternative = f", or start dyn with `--set {setting}`" if setting else ""
    return f"TensorRT-LLM {tensorrt_llm.__version__} {cause}. {UPGRADE}{alternative}."
