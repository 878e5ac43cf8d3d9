"""The scheduler's flags, which have vLLM's names."""

import argparse

from dyn_cli.backends.batching.scheduler import SchedulerConfig
from dyn_cli.backends.common.arguments import EngineArgumentParser, whole_number
from dyn_cli.core.errors import ConfigError


def add_scheduler_flags(
    parser: EngineArgumentParser, *, max_num_seqs: int, max_num_batched_tokens: int
) -> None:
    count = whole_number(1)
    parser.add_argument(
        "--max-model-len",
        type=lambda text: None if text == "auto" else count(text),
        help="The context, in tokens",
    )
    parser.add_argument("--block-size", type=count, default=16, help="Tokens in a cache block")
    parser.add_argument("--num-blocks", type=count, help="The size of the KV cache")
    parser.add_argument(
        "--max-num-seqs", type=count, default=max_num_seqs, help="Sequences in a step"
    )
    parser.add_argument(
        "--max-num-batched-tokens",
        type=count,
        default=max_num_batched_tokens,
        help="Tokens in a step",
    )
    parser.add_argument(
        "--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True
    )


def limits_from(args: argparse.Namespace, default_num_blocks: int) -> SchedulerConfig:
    return SchedulerConfig(
        block_size=args.block_size,
        num_blocks=args.num_blocks or default_num_blocks,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        prefix_caching=args.enable_prefix_caching,
    )


def fit_context(asked: int | None, model_limit: int, limits: SchedulerConfig) -> int:
    """The context length: what the user asked for, or else as much as the cache can hold."""
    capacity = limits.num_blocks * limits.block_size
    if asked is not None and asked > capacity:
        raise ConfigError(
            f"--max-model-len is {asked}, but the cache holds only {capacity} tokens "
            f"({limits.num_blocks} blocks of {limits.block_size}). Lower it or raise --num-blocks."
        )
    return asked or min(model_limit, capacity)
