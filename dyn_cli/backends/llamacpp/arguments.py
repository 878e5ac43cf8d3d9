"""The llamacpp backend's command-line flags. Importing this module does not load llama.cpp."""

from collections.abc import Sequence

from dyn_cli.backends.batching.arguments import add_scheduler_flags
from dyn_cli.backends.common.arguments import EngineArgumentParser, make_integer_parser
from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_card import GGUF_WEIGHTS

_MAX_NUM_SEQS = 127  # llama.cpp has 256 sequence ids, and `count_sequence_ids` needs up to 2n + 1.


def build_parser() -> EngineArgumentParser:
    """Build the parser of the flags that a user may pass to this backend."""
    parser = EngineArgumentParser("llamacpp")
    add_scheduler_flags(
        parser,
        max_num_seqs=16,
        max_num_batched_tokens=512,
        default_cache_size="one full context or 16,384 tokens, whichever is more, as far as that "
        "fits in a sixteenth of the host's memory and in 2 GiB",
    )
    parser.add_argument(
        "--threads",
        type=make_integer_parser(minimum=1),
        help="Number of threads that compute a step (default: one for each physical core of the "
        "worker, up to `OMP_NUM_THREADS` and the container's CPU limit)",
    )
    parser.add_argument(
        "--kv-cache-dtype",
        choices=("f16", "f32", "q8_0"),
        default="f16",
        help="Data type of the KV cache; `q8_0` takes about half the memory of `f16`",
    )
    parser.add_argument(
        "--flash-attn",
        choices=("auto", "on", "off"),
        default="auto",
        help="Whether llama.cpp uses its fused attention kernel",
    )
    return parser


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Validate the flags. A worker needs no GPU."""
    parsed = build_parser().read(args)
    if parsed.max_num_seqs > _MAX_NUM_SEQS:
        raise ConfigError(
            f"--max-num-seqs is {parsed.max_num_seqs}, but the llamacpp backend runs at most "
            f"{_MAX_NUM_SEQS} sequences at once. Lower it, or add workers with --dyn-workers."
        )
    if parsed.kv_cache_dtype == "q8_0" and parsed.flash_attn == "off":
        raise ConfigError("--kv-cache-dtype q8_0 needs flash attention. Remove --flash-attn off.")
    return Probe(weights=(GGUF_WEIGHTS,))
