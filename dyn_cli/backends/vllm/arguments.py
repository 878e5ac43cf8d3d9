"""vLLM's own argument parser."""

import argparse
from collections.abc import Sequence
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dyn_cli.backends.arguments import parse_arguments
from dyn_cli.backends.vllm.flags import SERVER_FLAGS
from dyn_cli.config.options import is_dyns
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, Probe, Refused
from dyn_cli.core.errors import ConfigError

_PARALLEL_SIZES = ("tensor", "pipeline", "data", "prefill_context")
_WEIGHTS_BY_LOAD_FORMAT = {
    "auto": (*HUGGING_FACE_WEIGHTS, "*.pt"),
    "dummy": (),
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
}


def parse(args: Sequence[str]) -> argparse.Namespace:
    return parse_arguments(_parser(), args, "vLLM")


def probe(args: Sequence[str]) -> Probe:
    parser = _parser()
    parsed = parse_arguments(parser, args, "vLLM")
    _refuse_what_slipped_past(vars(parsed), vars(parser.parse_args([])))
    gpus = 1
    for kind in _PARALLEL_SIZES:
        size = getattr(parsed, f"{kind}_parallel_size", 1)
        if size < 1:
            raise ConfigError(f"--{kind.replace('_', '-')}-parallel-size must be 1 or more.")
        gpus *= size
    return Probe(
        gpus_per_worker=gpus if current_platform.is_cuda_alike() else 0,
        weights=_WEIGHTS_BY_LOAD_FORMAT.get(parsed.load_format, HUGGING_FACE_WEIGHTS),
    )


def _parser() -> argparse.ArgumentParser:
    if not current_platform.device_type:
        raise ConfigError(
            "vLLM finds no device that this build supports. Check the GPU driver with nvidia-smi, "
            "or serve on the CPU with --backend transformers."
        )
    parser: argparse.ArgumentParser = FlexibleArgumentParser(prog="vllm", add_help=False)
    AsyncEngineArgs.add_cli_args(parser)
    return parser


def _refuse_what_slipped_past(parsed: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Abbreviations, and flags after `--`, arrive here without dyn having seen them."""
    for key, value in parsed.items():
        name = key.replace("_", "-")
        if is_dyns(name) and value != defaults[key]:
            raise ConfigError(f"dyn must see --{name} too. Spell it in full, before any `--`.")
        rule = SERVER_FLAGS.get(name)
        if isinstance(rule, Refused) and value != defaults[key]:
            raise ConfigError(f"dyn does not support --{name}. {rule.reason}")
