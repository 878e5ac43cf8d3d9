"""The scheduler's command-line flags, which use vLLM's names."""

import argparse
import sys
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from dyn_cli.backends.batching.scheduler import SchedulerConfig
from dyn_cli.backends.common.arguments import make_integer_parser
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.media import MediaKind
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import TASKS_BY_RUNNER, ModelTask, choose_task
from dyn_cli.core.request import Count


def add_scheduler_flags(
    parser: argparse.ArgumentParser,
    *,
    max_num_seqs: int,
    max_num_batched_tokens: int,
    default_cache_size: str,
) -> None:
    """Add the scheduler's flags to a backend's parser, with that backend's defaults.

    `default_cache_size` describes, for the help text, the cache's size without `--num-blocks`.
    """
    parse_count = make_integer_parser(minimum=1)
    parser.add_argument(
        "--max-model-len",
        type=lambda text: None if text == "auto" else parse_count(text),
        help="Context length in tokens, prompt plus output (default: `auto`, the model's limit or "
        "what the KV cache holds, whichever is less)",
    )
    parser.add_argument(
        "--block-size", type=parse_count, default=16, help="Number of tokens in a KV cache block"
    )
    parser.add_argument(
        "--num-blocks",
        type=parse_count,
        help=f"Number of blocks in each rank's KV cache (default: {default_cache_size})",
    )
    parser.add_argument(
        "--max-num-seqs",
        type=parse_count,
        default=max_num_seqs,
        help="Maximum number of sequences that a rank runs at once; the others wait in its queue",
    )
    parser.add_argument(
        "--max-num-batched-tokens",
        type=parse_count,
        default=max_num_batched_tokens,
        help="Maximum number of tokens in one step; longer prompts are prefilled in chunks",
    )
    parser.add_argument(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Reuse the KV cache blocks of earlier requests whose prompts begin the same way",
    )


def build_scheduler_config(args: argparse.Namespace, default_num_blocks: int) -> SchedulerConfig:
    return SchedulerConfig(
        block_size=args.block_size,
        num_blocks=args.num_blocks or default_num_blocks,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        prefix_caching=args.enable_prefix_caching,
    )


def resolve_context_length(
    max_model_len: int | None, model_limit: int, config: SchedulerConfig
) -> int:
    """Return `--max-model-len` if it was given, or else the longest context that fits the cache."""
    capacity = config.num_blocks * config.block_size
    if max_model_len is not None and max_model_len > capacity:
        raise ConfigError(
            f"--max-model-len is {max_model_len}, but the KV cache holds only {capacity} tokens "
            f"({config.num_blocks} blocks of {config.block_size}). Lower --max-model-len or raise "
            "--num-blocks."
        )
    return max_model_len or min(model_limit, capacity)


def check_max_model_len(max_model_len: int | None, model_limit: int) -> None:
    if (max_model_len or 0) > model_limit:
        raise ConfigError(
            f"--max-model-len is {max_model_len}, but this model's context is {model_limit} "
            "tokens. Lower --max-model-len."
        )


def add_scheduler_info(
    info: EngineInfo, config: SchedulerConfig, max_model_len: int | None
) -> EngineInfo:
    """Return `info`, which has the model's own context length, as a `BatchingEngine` serves it."""
    return replace(
        info,
        block_size=config.block_size,
        blocks_per_rank=config.num_blocks,
        prefix_caching=config.prefix_caching,
        context_length=resolve_context_length(max_model_len, info.context_length, config),
        max_running=config.max_num_seqs,
        resumes=True,
        isolates_slow_grammars=True,
    )


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    """Add vLLM's flags for choosing what the model is used for."""
    parser.add_argument(
        "--runner",
        choices=("auto", "generate", "pooling"),
        default="auto",
        help="Whether the model generates text, or returns embeddings or scores; `auto` goes by "
        "the model's files",
    )
    parser.add_argument(
        "--limit-mm-per-prompt",
        type=_parse_media_limits,
        default={},
        metavar="JSON",
        help='Maximum number of items of each kind in a prompt, such as `{"image": 2}`',
    )


def read_asked_task(args: argparse.Namespace) -> ModelTask | None:
    """Return the value of `Probe.task`."""
    return TASKS_BY_RUNNER.get(args.runner)


def resolve_task(args: argparse.Namespace, card: ModelCard) -> ModelTask:
    return choose_task(read_asked_task(args), card.task)


def resolve_media_limits(
    args: argparse.Namespace, kinds: Iterable[MediaKind]
) -> dict[MediaKind, int]:
    return {kind: args.limit_mm_per_prompt.get(kind, sys.maxsize) for kind in kinds}


def _parse_media_limits(text: str) -> dict[MediaKind, int]:
    try:
        return msgspec.json.decode(text, type=dict[MediaKind, Count])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f'{error}. Write it as {{"image": 2}}') from error
