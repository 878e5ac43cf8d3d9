"""The short spellings of vLLM's flags, and how dyn treats the flags of vLLM's API server.

dyn replaces that server, so each of its flags is one of dyn's own options, or is listed in
`SERVER_FLAGS` as unnecessary (`Needless`) or unsupported (`Refused`). A test checks that the
list is complete.
"""

from collections.abc import Mapping

from dyn_cli.backends.common.arguments import (
    DYN_NEEDS_KV_EVENTS,
    DYN_PLACES_RANKS,
    NO_DISAGGREGATION,
    NO_MIDDLEWARE,
    NO_SUCH_ROUTE,
    assign_to_flags,
)
from dyn_cli.core.backend import Needless, Refused
from dyn_cli.core.kv_transfer import SplitFlags, WorkerRole

PARALLELISM_KINDS = ("tensor", "pipeline", "data", "prefill-context")
"""The kinds of parallelism whose sizes multiply to a worker's number of GPUs."""

NIXL_CONNECTOR = "NixlConnector"
KV_ROLES: dict[WorkerRole, str] = {"prefill": "kv_producer", "decode": "kv_consumer"}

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
}

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "enable-prompt-tokens-details": Needless("usage always includes cached tokens."),
    "enable-request-id-headers": Needless("every response has an x-request-id header."),
    "enable-server-load-tracking": Needless("/dyn/status and /metrics always show the load."),
    "exclude-tools-when-tool-choice-none": Needless(
        "dyn always leaves the tools out of the prompt when tool_choice is none."
    ),
    **assign_to_flags(
        Needless("dyn serves no API documentation pages."),
        "disable-fastapi-docs enable-offline-docs",
    ),
    **assign_to_flags(
        Needless("--dyn-max-header-size and --dyn-max-body-size limit the size of a request."),
        "h11-max-incomplete-event-size h11-max-header-count",
    ),
    "trust-request-mm-kwargs": Needless(
        "requests cannot set the options of media processing. Use --mm-processor-kwargs."
    ),
    **assign_to_flags(
        Needless("dyn has its own request log, without prompts. See --dyn-log-requests."),
        "disable-uvicorn-access-log disable-access-log-for-endpoints uvicorn-log-level max-log-len",
    ),
    "log-error-stack": Needless("dyn always logs the stack trace of an unexpected error."),
    **assign_to_flags(
        Refused(DYN_PLACES_RANKS),
        """headless-client-handshake-address data-parallel-rank data-parallel-start-rank
        data-parallel-size-local data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb data-parallel-supervisor-port enable-elastic-ep
        dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
        dp-supervisor-probe-failure-threshold""",
    ),
    "kv-events-config": Refused(DYN_NEEDS_KV_EVENTS),
    "middleware": Refused(NO_MIDDLEWARE),
    **assign_to_flags(
        Refused(NO_DISAGGREGATION),
        "tokens-only enable-scale-out mm-tensor-refs-config enable-prompt-token-ids",
    ),
    **assign_to_flags(
        Refused(NO_SUCH_ROUTE),
        """grpc grpc-port enable-flash-late-interaction cohere-is-reasoning-model tool-server
        endpoint-plugin-stop-timeout""",
    ),
    "cohere-format": Refused("Set cohere_format in --default-chat-template-kwargs instead."),
    "anthropic-disabled-thinking-effort": Refused(
        "A request that disables thinking always turns it off. To only reduce thinking, have "
        "clients send output_config.effort.",
        harmless=("auto", "none"),
    ),
    "enable-per-request-metrics": Refused(
        "Responses do not include timings yet. Use the latency histograms in /metrics."
    ),
}


def read_split_flags(flags: Mapping[str, str]) -> SplitFlags:
    """Find NIXL and its role in `--kv-transfer-config`, which may be JSON or dotted flags."""
    text = " ".join(f"{k} {v}" for k, v in flags.items() if k.startswith("kv-transfer-config"))
    if NIXL_CONNECTOR not in text:
        return SplitFlags()
    roles = [role for role, kv_role in KV_ROLES.items() if kv_role in text]
    return SplitFlags(role=roles[0] if len(roles) == 1 else None, has_own_transport=True)
