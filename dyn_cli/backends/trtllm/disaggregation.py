"""The prefill/decode split through TensorRT-LLM's `DisaggregatedParams` and cache transceiver."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import tensorrt_llm
from tensorrt_llm.llmapi.llm_args import TorchLlmArgs

from dyn_cli.core.backend import EngineLaunch
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.request import Request

_HANDOFF_FIELDS = (
    *("first_gen_tokens", "first_gen_log_probs", "draft_tokens", "opaque_state"),
    *("ctx_request_id", "disagg_request_id", "ctx_dp_rank", "ctx_info_endpoint"),
)


def add_transceiver(options: Mapping[str, Any], launch: EngineLaunch) -> dict[str, Any]:
    """Return `options` with the defaults that a worker with a role needs."""
    if launch.role == "both":
        return dict(options)
    if launch.offload:
        raise ConfigError(
            "dyn does not combine TensorRT-LLM's cache transceiver with its own KV connector. "
            "Remove the --dyn-kv-* options, or the prefill/decode split."
        )
    transceiver = {"backend": "DEFAULT"} | (options.get("cache_transceiver_config") or {})
    defaults = {}
    if launch.role == "prefill" and "disable_overlap_scheduler" in TorchLlmArgs.model_fields:
        defaults["disable_overlap_scheduler"] = True  # Some releases need that for a prefill.
    return {**defaults, **options, "cache_transceiver_config": transceiver}


def describe_handoff_format(args: Any) -> dict[str, str]:
    return {
        "the engine": f"trtllm {tensorrt_llm.__version__}",
        "dtype": str(args.dtype),
        "kv_cache_config.dtype": str(args.kv_cache_config.dtype),
        "kv_cache_config.tokens_per_block": str(args.kv_cache_config.tokens_per_block),
    }


def build_split_kwargs(request: Request) -> dict[str, Any]:
    """Return the further arguments of `generate_async` on an engine that has a role."""
    from tensorrt_llm.disaggregated_params import DisaggregatedParams

    if request.prefills_only:
        params = DisaggregatedParams(request_type="context_only")
        if hasattr(params, "disagg_request_id"):  # It must be unique among all engines.
            params.disagg_request_id = 2**62 + secrets.randbits(62)
        return {"disaggregated_params": params, "streaming": False}
    if not request.handoff:
        return {"disaggregated_params": DisaggregatedParams(request_type="context_and_generation")}
    fields = msgspec.msgpack.decode(request.handoff)
    if "first_gen_log_probs" in fields:
        fields["first_gen_log_probs"] = _rebuild_logprobs(fields["first_gen_log_probs"])
    return {"disaggregated_params": DisaggregatedParams(request_type="generation_only", **fields)}


def read_handoff(result: Any) -> bytes:
    """Return the handoff in a prefill's result, or nothing if it has none."""
    params = result.outputs[0].disaggregated_params
    fields = {name: getattr(params, name, None) for name in _HANDOFF_FIELDS}
    given = {name: value for name, value in fields.items() if value is not None}
    return msgspec.msgpack.encode(given) if given else b""


def _rebuild_logprobs(value: Any) -> Any:
    from tensorrt_llm.executor.result import Logprob

    if isinstance(value, dict):
        return {token_id: Logprob(**fields) for token_id, fields in value.items()}
    return list(map(_rebuild_logprobs, value)) if isinstance(value, list) else value
