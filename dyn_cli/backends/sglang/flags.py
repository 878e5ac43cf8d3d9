"""The flags of `sglang serve` that are neither dyn's own options nor plain engine arguments."""

from dyn_cli.backends.common.server_flags import (
    NO_DISAGGREGATION,
    NO_SUCH_ROUTE,
    ONE_HOST,
    OWN_EVENTS,
    assign_to_flags,
)
from dyn_cli.core.backend import Needless, Refused
from dyn_cli.core.features import NOT_GENERATIVE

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
    "nccl-init-addr": "dist-init-addr",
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
    "incremental-streaming-output": Needless("dyn always turns it on."),
    **assign_to_flags(
        Needless("dyn logs no requests and no prompts."),
        "log-level-http uvicorn-access-log-exclude-prefixes",
    ),
    **assign_to_flags(Needless("each worker gets ports of its own."), "nccl-port dist-init-addr"),
    "load-balance-method": Needless("dyn's router picks the rank; see --dyn-router."),
    "enable-http-worker-reuseport": Needless("dyn's frontends always share one port."),
    "admin-api-key": Needless("dyn has no admin routes, and is managed over a private socket."),
    "nnodes": Refused(ONE_HOST, harmless=("1",)),
    "node-rank": Refused(ONE_HOST, harmless=("0",)),
    "use-ray": Refused(ONE_HOST),
    "disaggregation-mode": Refused(NO_DISAGGREGATION, harmless=("null",)),
    **assign_to_flags(Refused(NO_DISAGGREGATION), "encoder-only language-only"),
    "kv-events-config": Refused(OWN_EVENTS),
    "constrained-json-whitespace-pattern": Refused(
        "dyn writes the grammars itself. Use --constrained-json-max-whitespace-cnt."
    ),
    "is-embedding": Refused(NOT_GENERATIVE),
    "default-priority-value": Refused("A request's priority is 0 unless set.", harmless=("0",)),
    **assign_to_flags(
        Refused("dyn speaks only HTTP/1.1. Put a proxy in front of it."),
        "enable-http2 http2-max-concurrent-streams http2-initial-connection-window-size",
    ),
    **assign_to_flags(
        Refused(NO_SUCH_ROUTE),
        """grpc-mode grpc-port grpc-response-timeout-secs sidecar sidecar-args
        enable-response-store file-storage-path tool-server asr-max-buffer-seconds
        asr-max-concurrent-sessions enable-streaming-session weight-version
        checkpoint-prepare-on-startup""",
    ),
    "warmups": Refused("Those functions run in SGLang's HTTP server. dyn sends its own warm-up."),
    "completion-template": Refused("dyn's /v1/completions does not take a suffix."),
    **assign_to_flags(
        Refused("dyn's responses have no sglext field. Have clients send return_token_ids."),
        "return-input-ids return-output-ids",
    ),
    **assign_to_flags(
        Refused("It needs SGLang's scheduler to parse the reasoning, which dyn does itself."),
        "strip-thinking-cache enable-strict-thinking",
    ),
}
