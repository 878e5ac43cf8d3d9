"""The flags of `trtllm-serve`, and keys of its YAML, that are neither dyn's nor the engine's."""

from dyn_cli.backends.common.server_flags import (
    NO_MIDDLEWARE,
    NO_SUCH_ROUTE,
    NOT_YET,
    ONE_HOST,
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

NO_ADAPTERS = "`trtllm-serve` has no flag that names adapters, so merge one into the model."
_ONLY_TEXT = "dyn only takes and generates text."

SERVER_FLAGS: dict[str, Needless | Refused] = {
    "num-input-processor-workers": Needless("dyn's frontend does the tokenizing."),
    "num-media-load-workers": Needless("dyn loads no media."),
    "postprocess-tokenizer-dir": Needless("dyn's workers decode with the model's tokenizer."),
    "num-postprocess-workers": Refused("dyn's workers do the postprocessing.", harmless=("0",)),
    "post-processor-hook": Refused("Use --dyn-postprocessor."),
    "custom-tokenizer": Refused("Give its name to --tokenizer-mode, so that dyn uses it too."),
    "report-addr": Refused("Use --dyn-ready-file."),
    "middleware": Refused(NO_MIDDLEWARE),
    "max-beam-width": Refused("dyn has no beam search.", harmless=("1",)),
    "orchestrator-type": Refused(ONE_HOST, harmless=("rpc",)),
    "lora-config": Refused(NO_ADAPTERS),
    "agent-percentage": Refused(NOT_YET, harmless=("0", "0.0")),
    **assign_to_flags(Refused(NO_SUCH_ROUTE), "grpc grpc-protocol internal-request-auth-key"),
    **assign_to_flags(
        Refused(_ONLY_TEXT),
        """enable-visual-gen visual-gen-args media-io-kwargs video-pruning-rate mm-encoder-only
        encode-only""",
    ),
    **assign_to_flags(
        Refused(NOT_YET),
        """allow-request-chat-template agent-types server-role metadata-server-config-file
        disagg-cluster-uri disagg-cluster cache-transceiver-config""",
    ),
}
