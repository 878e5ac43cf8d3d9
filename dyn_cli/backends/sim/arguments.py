"""The sim backend's flags."""

import argparse
from collections.abc import Sequence

from dyn_cli.backends.arguments import Parser, non_negative, whole_number
from dyn_cli.backends.batching.arguments import add_scheduler_flags
from dyn_cli.backends.sim.pace import DEFAULT_STEP_MS


def parse(args: Sequence[str]) -> argparse.Namespace:
    parser = Parser("sim")
    add_scheduler_flags(parser, max_num_seqs=1024, max_num_batched_tokens=8192)
    parser.add_argument("--step-ms", type=non_negative, default=DEFAULT_STEP_MS)
    parser.add_argument("--prefill-tokens-per-s", type=non_negative)
    parser.add_argument("--context-tokens-per-s", type=non_negative, default=0)
    parser.add_argument("--cache-events", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--data-parallel-size", "-dp", type=whole_number(1), default=1)
    parser.add_argument("--startup-s", type=non_negative, default=0)
    parser.add_argument("--reply-tokens", type=whole_number(1), default=64)
    return parser.read(args)
