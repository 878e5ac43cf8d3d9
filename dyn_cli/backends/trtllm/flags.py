"""The other spellings of `trtllm-serve`'s flags, and how dyn treats the flags of its HTTP server.

dyn replaces that server, so each of its flags and YAML keys is one of dyn's own options, or is
listed in `SERVER_FLAGS` as unnecessary (`Needless`) or unsupported (`Refused`).
"""

from dyn_cli.backends.common.arguments import (
    NO_MIDDLEWARE,
    NO_SUCH_ROUTE,
    NOT_SUPPORTED_YET,
    SINGLE_HOST_ONLY,
    assign_to_flags,
)
from dyn_cli.core.backend import Needless, Refused

ALIASES = {
    "tp-size": "tensor-parallel-size",
    "pp-size": "pipeline-parallel-size",
    "cp-size": "context-parallel-size",
    "ep-size": "moe-expert-parallel-size",
    "cluster-size": "moe-cluster-parallel-size",
    "kv-cache-free-gpu-memory-fraction": "free-gpu-memory-fraction",
}

NO_ADAPTERS = "`trtllm-serve` has no flag that names adapters. Merge the adapter into the model."
_ONLY_TEXT = "dyn's trtllm backend supports only text input and output."

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "num-input-processor-workers": Needless("dyn's frontend tokenizes the prompts."),
    "num-media-load-workers": Needless("dyn's trtllm backend takes no media."),
    "postprocess-tokenizer-dir": Needless("dyn's workers decode with the model's tokenizer."),
    "num-postprocess-workers": Refused("dyn's workers do the postprocessing.", harmless=("0",)),
    "post-processor-hook": Refused("Use --dyn-postprocessor instead."),
    "custom-tokenizer": Refused(
        "Pass the tokenizer's name to --tokenizer-mode, so that dyn uses it too."
    ),
    "report-addr": Refused("Use --dyn-ready-file instead."),
    "middleware": Refused(NO_MIDDLEWARE),
    "max-beam-width": Refused("dyn does not support beam search.", harmless=("1",)),
    "orchestrator-type": Refused(SINGLE_HOST_ONLY, harmless=("rpc",)),
    "server-role": Refused("Pass --dyn-role prefill or --dyn-role decode instead."),
    "lora-config": Refused(NO_ADAPTERS),
    "agent-percentage": Refused(NOT_SUPPORTED_YET, harmless=("0", "0.0")),
    **assign_to_flags(Refused(NO_SUCH_ROUTE), "grpc grpc-protocol internal-request-auth-key"),
    **assign_to_flags(
        Refused(_ONLY_TEXT),
        """enable-visual-gen visual-gen-args media-io-kwargs video-pruning-rate mm-encoder-only
        encode-only""",
    ),
    **assign_to_flags(
        Refused(NOT_SUPPORTED_YET),
        """allow-request-chat-template agent-types metadata-server-config-file
        disagg-cluster-uri disagg-cluster""",
    ),
}

PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
