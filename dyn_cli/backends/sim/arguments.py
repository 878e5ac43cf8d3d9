"""The sim backend's flags."""

import argparse
from collections.abc import Sequence
from functools import partial

from dyn_cli.backends.batching.arguments import add_scheduler_flags
from dyn_cli.backends.common.arguments import EngineArgumentParser, non_negative, whole_number
from dyn_cli.backends.sim.timing import DEFAULT_STEP_MS


def parse(args: Sequence[str]) -> argparse.Namespace:
    return build_parser().read(args)


def build_parser() -> EngineArgumentParser:
    parser = EngineArgumentParser("sim")
    add_scheduler_flags(parser, max_num_seqs=1024, max_num_batched_tokens=8192)
    number = partial(parser.add_argument, type=non_negative)
    count = partial(parser.add_argument, type=whole_number(1))
    number("--step-ms", default=DEFAULT_STEP_MS, help="The time of a step; 0 is no waiting at all")
    number("--prefill-tokens-per-s", help="Adds a prompt's time to its step")
    number("--context-tokens-per-s", default=0, help="Adds the time of attending to the context")
    number("--startup-s", default=0, help="The time of loading")
    count("--data-parallel-size", "-dp", default=1, help="Ranks in each worker")
    count("--tensor-parallel-size", "-tp", help="Takes so many GPUs for each rank, and uses none")
    number("--gpu-memory-utilization", help="Claims this share of each GPU, and uses none")
    count("--reply-tokens", default=64, help="Where a reply ends, unless ignore_eos")
    parser.add_argument("--cache-events", action=argparse.BooleanOptionalAction, default=True)
    return parser
