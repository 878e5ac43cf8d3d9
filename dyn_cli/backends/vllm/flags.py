"""The flags of `vllm serve` that are neither dyn's own options nor plain engine arguments."""

from dyn_cli.backends.server_flags import (
    NO_SUCH_ROUTE,
    NOT_YET,
    ONE_HOST,
    OWN_EVENTS,
    OWN_GPUS,
    USE_A_PROXY,
    each,
)
from dyn_cli.core.backend import Needless, Refused

ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpl": "data-parallel-size-local",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "dpm": "data-parallel-multi-port-external-lb",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "sc": "speculative-config",
    "dc": "diffusion-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "asc": "api-server-count",
}

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "enable-prompt-tokens-details": Needless("usage always includes cached tokens."),
    "enable-request-id-headers": Needless("every answer has an x-request-id header."),
    "enable-server-load-tracking": Needless("/dyn/status and /metrics always show the load."),
    "exclude-tools-when-tool-choice-none": Needless("dyn always leaves them out then."),
    "disable-fastapi-docs": Needless("dyn serves no documentation pages."),
    **each(
        Needless("dyn logs no requests and no prompts."),
        "disable-uvicorn-access-log disable-access-log-for-endpoints uvicorn-log-level max-log-len",
    ),
    "log-error-stack": Needless("dyn always logs the stack of an unexpected error."),
    "nnodes": Refused(ONE_HOST, harmless=("1",)),
    "node-rank": Refused(ONE_HOST, harmless=("0",)),
    **each(
        Refused(ONE_HOST),
        """headless headless-client-handshake-address data-parallel-rank data-parallel-start-rank
        data-parallel-size-local data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb data-parallel-supervisor-port enable-elastic-ep
        dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
        dp-supervisor-probe-failure-threshold""",
    ),
    "api-server-count": Refused("dyn runs one frontend of its own.", harmless=("1",)),
    "device-ids": Refused(OWN_GPUS),
    "kv-events-config": Refused(OWN_EVENTS),
    "hf-token": Refused("Set HF_TOKEN, which stays out of the process list."),
    "logprobs-mode": Refused("They are the model's own everywhere.", harmless=("raw_logprobs",)),
    "max-logprobs": Refused("The limit is 20 on every backend.", harmless=("20",)),
    "uds": Refused("Use --host and --port."),
    "response-role": Refused(NOT_YET, harmless=("assistant",)),
    "chat-template-content-format": Refused(NOT_YET, harmless=("auto",)),
    "fingerprint-mode": Refused(NOT_YET, harmless=("none",)),
    "sse-keep-alive-interval": Refused(NOT_YET, harmless=("0",)),
    "ssl-cert-reqs": Refused(USE_A_PROXY, harmless=("0",)),
    **each(
        Refused(USE_A_PROXY),
        """ssl-ca-certs ssl-ciphers enable-ssl-refresh middleware h11-max-incomplete-event-size
        h11-max-header-count""",
    ),
    **each(
        Refused(NO_SUCH_ROUTE),
        """grpc grpc-port tokens-only enable-scale-out mm-tensor-refs-config enable-offline-docs
        enable-tokenizer-info-endpoint enable-flash-late-interaction cohere-is-reasoning-model
        cohere-format anthropic-disabled-thinking-effort tool-server""",
    ),
    **each(
        Refused(NOT_YET),
        """trust-request-chat-template trust-request-mm-kwargs reasoning-effort-map
        return-tokens-as-token-ids reasoning-parser-plugin tool-parser-plugin
        tool-strict-level enable-per-request-metrics enable-force-include-usage enable-log-outputs
        enable-log-deltas fingerprint-value max-tokenize-tokens""",
    ),
}
