"""The flags of `sglang serve` that are neither dyn's own options nor plain engine arguments."""

from dyn_cli.backends.server_flags import (
    NO_SUCH_ROUTE,
    NOT_YET,
    ONE_HOST,
    OWN_EVENTS,
    OWN_GPUS,
    OWN_JSON,
    USE_A_PROXY,
    each,
)
from dyn_cli.core.backend import Needless, Refused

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

_OWN_PORTS = "Leave it out: each worker gets ports of its own."

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "enable-cache-report": Needless("usage always includes cached tokens."),
    "incremental-streaming-output": Needless("dyn always turns it on."),
    "skip-server-warmup": Needless("dyn sends no request of its own."),
    **each(
        Needless("dyn logs no requests and no prompts."),
        "log-level-http uvicorn-access-log-exclude-prefixes",
    ),
    "nnodes": Refused(ONE_HOST, harmless=("1",)),
    "node-rank": Refused(ONE_HOST, harmless=("0",)),
    **each(Refused(ONE_HOST), "use-ray encoder-only language-only"),
    **each(Refused(_OWN_PORTS), "nccl-port dist-init-addr"),
    "base-gpu-id": Refused(OWN_GPUS, harmless=("0",)),
    "gpu-id-step": Refused(OWN_GPUS, harmless=("1",)),
    "kv-events-config": Refused(OWN_EVENTS),
    "disaggregation-mode": Refused(NOT_YET, harmless=("null",)),
    "load-balance-method": Refused("dyn picks the rank; see --dyn-router.", harmless=("auto",)),
    "tokenizer-worker-num": Refused("dyn's frontend does the tokenizing.", harmless=("1",)),
    **each(
        Refused(OWN_JSON),
        """constrained-json-whitespace-pattern constrained-json-disable-any-whitespace
        constrained-json-max-whitespace-cnt""",
    ),
    "is-embedding": Refused("dyn only generates text."),
    "sampling-defaults": Refused("Use --generation-config.", harmless=("model",)),
    "preferred-sampling-params": Refused("Use --override-generation-config."),
    "hf-chat-template-name": Refused("Pass the template itself with --chat-template."),
    "default-priority-value": Refused("A request's priority is 0 unless set.", harmless=("0",)),
    **each(
        Refused(USE_A_PROXY),
        """ssl-ca-certs ssl-keyfile-password enable-ssl-refresh enable-http2
        http2-max-concurrent-streams http2-initial-connection-window-size
        enable-http-worker-reuseport""",
    ),
    **each(
        Refused(NO_SUCH_ROUTE),
        """admin-api-key grpc-mode grpc-port grpc-response-timeout-secs sidecar sidecar-args
        enable-response-store file-storage-path tool-server asr-max-buffer-seconds
        asr-max-concurrent-sessions enable-streaming-session weight-version""",
    ),
    **each(
        Refused(NOT_YET),
        """warmups checkpoint-prepare-on-startup trust-request-chat-template completion-template
        return-input-ids return-output-ids allow-auto-truncate strip-thinking-cache
        stream-response-default-include-usage enable-strict-thinking""",
    ),
}
