"""The other spellings of SGLang's flags, and how dyn treats the flags of SGLang's HTTP server.

dyn replaces that server, so each of its flags is one of dyn's own options, or is listed in
`SERVER_FLAGS` as unnecessary (`Needless`) or unsupported (`Refused`). A test checks that the
list is complete.
"""

from collections.abc import Mapping

from dyn_cli.backends.common.arguments import (
    DYN_NEEDS_KV_EVENTS,
    NO_DISAGGREGATION,
    NO_SUCH_ROUTE,
    assign_to_flags,
)
from dyn_cli.core.backend import Needless, Refused
from dyn_cli.core.kv_transfer import SplitFlags, WorkerRole

ALIASES = {
    "tensor-parallel-size": "tp-size",
    "tp": "tp-size",
    "pipeline-parallel-size": "pp-size",
    "data-parallel-size": "dp-size",
    "dp": "dp-size",
    "expert-parallel-size": "ep-size",
    "ep": "ep-size",
    "attention-data-parallel-size": "attn-dp-size",
    "attention-context-parallel-size": "attn-cp-size",
    "decode-context-parallel-size": "dcp-size",
    "moe-data-parallel-size": "moe-dp-size",
    "context-bucket": "cuda-graph-prefill-max-context",
    "enable-rocm-allreduce-fusion": "enable-aiter-allreduce-fusion",
    "speculative-draft-model": "speculative-draft-model-path",
    "enable-hicache": "enable-hierarchical-cache",
    "hierarchical-sparse-attention-extra-config": "hisparse-config",
    "max-loaded-loras": "max-host-loras",
    "max-loras-per-batch": "max-device-loras",
    "lora-eviction-policy": "device-lora-eviction-policy",
    "kda-dwdp-size": "dense-dwdp-size",
}

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "enable-cache-report": Needless("usage always includes cached tokens."),
    "enable-response-store": Needless("dyn stores responses. See --dyn-response-store-size."),
    "incremental-streaming-output": Needless("dyn always streams incrementally."),
    **assign_to_flags(
        Needless("dyn has its own request log, without prompts. See --dyn-log-requests."),
        "log-level-http uvicorn-access-log-exclude-prefixes",
    ),
    "nccl-port": Needless("dyn gives each worker its own ports."),
    "load-balance-method": Needless("dyn's router picks the data-parallel rank. See --dyn-router."),
    "enable-http-worker-reuseport": Needless("dyn's frontends always share one port."),
    "admin-api-key": Needless("dyn's admin routes are off unless --dyn-admin-key is set."),
    "use-ray": Refused(
        "To run on Ray, pass --dyn-ray, with --nnodes for an engine on several hosts."
    ),
    "enable-pd-role-switch": Refused("A worker keeps its role. Scale each role's pool instead."),
    **assign_to_flags(Refused(NO_DISAGGREGATION), "encoder-only language-only"),
    "kv-events-config": Refused(DYN_NEEDS_KV_EVENTS),
    "constrained-json-whitespace-pattern": Refused(
        "dyn builds JSON grammars itself. Use --constrained-json-max-whitespace-cnt instead."
    ),
    "default-priority-value": Refused(
        "A request without a priority always has priority 0.", harmless=("0",)
    ),
    **assign_to_flags(
        Refused("dyn serves only HTTP/1.1. For HTTP/2, put a proxy in front of dyn."),
        "enable-http2 http2-max-concurrent-streams http2-initial-connection-window-size",
    ),
    **assign_to_flags(
        Refused(NO_SUCH_ROUTE),
        """grpc-mode grpc-port grpc-response-timeout-secs sidecar sidecar-args
        file-storage-path tool-server asr-max-buffer-seconds
        asr-max-concurrent-sessions enable-streaming-session weight-version
        checkpoint-prepare-on-startup""",
    ),
    "warmups": Refused(
        "Warm-up functions need SGLang's HTTP server. dyn sends its own warm-up request."
    ),
    "completion-template": Refused("dyn's /v1/completions does not accept a suffix."),
    **assign_to_flags(
        Refused("dyn's responses have no sglext field. Have clients send return_token_ids."),
        "return-input-ids return-output-ids",
    ),
    **assign_to_flags(
        Refused("The flag needs SGLang's scheduler to parse the reasoning, but dyn parses it."),
        "strip-thinking-cache enable-strict-thinking",
    ),
}

# Attention data parallelism is not listed, because its ranks share the GPUs of `tp_size`.
PARALLEL_SIZES = ("tp_size", "pp_size", "dp_size")


def read_split_flags(flags: Mapping[str, str]) -> SplitFlags:
    roles: dict[str, WorkerRole] = {"prefill": "prefill", "decode": "decode"}
    return SplitFlags(role=roles.get(flags.get("disaggregation-mode", "")), has_own_transport=True)
