"""The sim backend's command-line flags."""

import argparse
from collections.abc import Sequence

from dyn_cli.backends.batching.arguments import add_scheduler_flags, add_task_flags, read_asked_task
from dyn_cli.backends.common.arguments import (
    EngineArgumentParser,
    make_integer_parser,
    parse_non_negative,
)
from dyn_cli.backends.sim.reply_script import load_reply_script
from dyn_cli.backends.sim.timing import DEFAULT_PREFILL_TOKENS_PER_S, DEFAULT_STEP_MS
from dyn_cli.core.backend import Probe

DEFAULT_CACHE_TOKENS = 2**18


def build_parser() -> EngineArgumentParser:
    parser = EngineArgumentParser("sim")
    add_scheduler_flags(
        parser,
        max_num_seqs=1024,
        max_num_batched_tokens=8192,
        default_cache_size=f"enough for {DEFAULT_CACHE_TOKENS:,} tokens, or for one full context "
        "if that is more",
    )
    add_task_flags(parser)
    parse_count = make_integer_parser(minimum=1)
    parser.add_argument(
        "--media-tokens",
        type=parse_count,
        default=64,
        help="Number of prompt tokens that each image, recording or video takes",
    )
    parser.add_argument(
        "--step-ms",
        type=parse_non_negative,
        default=DEFAULT_STEP_MS,
        help="Simulated base duration of each engine step in milliseconds; 0 runs without delays",
    )
    parser.add_argument(
        "--prefill-tokens-per-s",
        type=parse_non_negative,
        help="Simulated prefill speed, which adds time to a step for each prompt token that it "
        f"computes; 0 adds none (default: {DEFAULT_PREFILL_TOKENS_PER_S:,}, or 0 with --step-ms 0)",
    )
    parser.add_argument(
        "--context-tokens-per-s",
        type=parse_non_negative,
        default=0,
        help="Simulated attention speed, which adds time to a step for each context token of the "
        "sequences in its batch; 0 adds none",
    )
    parser.add_argument(
        "--startup-s",
        type=parse_non_negative,
        default=0,
        help="Simulated time that a worker takes to load the model, in seconds",
    )
    parser.add_argument(
        "--wake-s",
        type=parse_non_negative,
        help="Simulated time that a worker takes to wake, in seconds; with this flag, a model that "
        "is idle or swapped out sleeps instead of exiting",
    )
    parser.add_argument(
        "--data-parallel-size",
        "-dp",
        type=parse_count,
        default=1,
        help="Number of data-parallel ranks in each worker, each with its own scheduler and KV "
        "cache",
    )
    parser.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=parse_count,
        help="Number of GPUs to reserve for each rank, for testing GPU placement; sim does not use "
        "them",
    )
    parser.add_argument(
        "--gpu-memory-utilization",
        type=parse_non_negative,
        help="Fraction of each GPU's memory to reserve, for testing GPU sharing; sim does not "
        "allocate it",
    )
    parser.add_argument(
        "--reply-tokens",
        type=parse_count,
        default=64,
        help="Length of a generated reply in tokens, unless the request sets `ignore_eos` or a "
        "higher `min_tokens`",
    )
    parser.add_argument(
        "--reply-script",
        type=load_reply_script,
        metavar="FILE",
        help="TOML or JSON file of rules that choose each reply by the text of its prompt, for "
        "testing agents",
    )
    parser.add_argument(
        "--cache-events",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Publish KV cache events to the router; without them, the router predicts what each "
        "rank has cached",
    )
    return parser


def parse_args(args: Sequence[str]) -> argparse.Namespace:
    return build_parser().read(args)


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Validate the flags and report the GPUs to reserve. sim downloads no weights."""
    parsed = parse_args(args)
    return Probe(
        gpus_per_worker=(parsed.tensor_parallel_size or 0) * parsed.data_parallel_size,
        weights=(),
        gpu_memory_fraction=parsed.gpu_memory_utilization,
        gpu_memory_flag="--gpu-memory-utilization",
        task=read_asked_task(parsed),
    )
