"""Works out which request fields the installed TensorRT-LLM release supports.

The stable release, 1.2, accepts the same sampling parameters as the pre-releases that support
everything, but silently ignores several of them. Only the version number shows that difference, so
dyn cannot probe for it.
"""

from typing import Any

import tensorrt_llm
from packaging.version import InvalidVersion, Version

from dyn_cli.backends.trtllm import BACKEND

_FULL_SUPPORT_FROM = Version("1.3.0rc29")
UPGRADE = f"Install TensorRT-LLM {_FULL_SUPPORT_FROM} or later"
_IGNORED_BY_TORCH_SAMPLER = (
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "min_p",
    "seed",
)
_CPP_SAMPLER = "TRTLLMSampler"


def is_limited_release() -> bool:
    """Return whether the installed TensorRT-LLM is older than 1.3.0rc29.

    Earlier pre-releases of 1.3 count as limited too, because they gained the missing features
    one at a time. So does a version that cannot be parsed.
    """
    try:
        return Version(tensorrt_llm.__version__) < _FULL_SUPPORT_FROM
    except InvalidVersion:
        return True


def list_unsupported_fields(llm_args: Any) -> dict[str, str]:
    """Map each request field that the engine would ignore or get wrong to the cause and the fix."""
    unsupported = _list_limited_release_fields(llm_args) if is_limited_release() else {}
    policy = getattr(llm_args.scheduler_config, "waiting_queue_policy", None)
    if policy is None:
        unsupported["priority"] = _explain("has no priority queue")
    elif getattr(policy, "value", policy) != "priority":
        # With any other policy, the engine accepts a priority and ignores it.
        unsupported["priority"] = BACKEND.features.notes["priority"]
    return unsupported


def _list_limited_release_fields(llm_args: Any) -> dict[str, str]:
    unsupported = {
        "logprobs": _explain("can leave the sampled token out of its logprobs"),
        "prompt_logprobs": _explain("scores only the likeliest tokens, not the prompt's own"),
        # The sampler also counts the prompt towards the minimum.
        "min_tokens": _explain("does not reliably suppress the end-of-sequence token"),
    }
    if llm_args.kv_cache_config.enable_block_reuse:
        # The router would offer salted blocks to requests that cannot reuse them.
        unsupported["cache_salt"] = _explain(
            "leaves the salt out of its KV cache events",
            setting="kv_cache_config.enable_block_reuse=false",
        )
    # Speculative decoding can bring a sampler of its own, whatever `sampler_type` says.
    can_choose_sampler = hasattr(llm_args, "sampler_type") and llm_args.speculative_config is None
    if not (can_choose_sampler and llm_args.sampler_type == _CPP_SAMPLER):
        setting = f"sampler_type={_CPP_SAMPLER}" if can_choose_sampler else None
        for name in _IGNORED_BY_TORCH_SAMPLER:
            unsupported[name] = _explain(f"ignores {name} in its default sampler", setting=setting)
    return unsupported


def _explain(cause: str, *, setting: str | None = None) -> str:
    """Return the cause as a sentence, followed by its fixes: an upgrade, or else `setting`."""
    alternative = f", or start dyn with `--set {setting}`" if setting else ""
    return f"TensorRT-LLM {tensorrt_llm.__version__} {cause}. {UPGRADE}{alternative}."
