"""The transformers backend's flags."""

import argparse
from collections.abc import Sequence

from dyn_cli.backends.batching.arguments import add_scheduler_flags
from dyn_cli.backends.common.arguments import EngineArgumentParser

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # as in vLLM


def parse(args: Sequence[str], *, from_dyn: bool = False) -> argparse.Namespace:
    """`from_dyn` admits the flags that dyn hands on, which a user must not give the engine."""
    parser = build_parser()
    if from_dyn:
        parser.add_argument("--model")
        parser.add_argument("--trust-remote-code", action="store_true")
    return parser.read(args)


def build_parser() -> EngineArgumentParser:
    parser = EngineArgumentParser("transformers")
    add_scheduler_flags(parser, max_num_seqs=64, max_num_batched_tokens=512)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPE_ALIASES.get(name, name),
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
    )
    return parser
