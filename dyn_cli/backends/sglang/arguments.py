"""SGLang's own argument parser."""

import argparse
from collections.abc import Sequence
from math import prod

from sglang.srt.server_args import ServerArgs

from dyn_cli.backends.arguments import parse_arguments, refuse_what_slipped_past
from dyn_cli.backends.sglang.flags import SERVER_FLAGS
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, Probe
from dyn_cli.core.errors import ConfigError

_PARALLEL_SIZES = ("tp_size", "pp_size", "dp_size")  # attention-DP ranks divide the first
_WEIGHTS_BY_LOAD_FORMAT = {
    "dummy": (),
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
}


def parse(args: Sequence[str]) -> argparse.Namespace:
    return parse_arguments(build_parser(), args, "SGLang")


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    parser = build_parser()
    parsed = parse_arguments(parser, args, "SGLang")
    refuse_what_slipped_past(parser, parsed, SERVER_FLAGS)
    for name in _PARALLEL_SIZES:
        if getattr(parsed, name) < 1:
            raise ConfigError(f"--{name.replace('_', '-')} must be 1 or more.")
    on_gpus = parsed.device == "cuda" or (parsed.device is None and visible_gpus > 0)
    return Probe(
        gpus_per_worker=prod(getattr(parsed, name) for name in _PARALLEL_SIZES) if on_gpus else 0,
        weights=_WEIGHTS_BY_LOAD_FORMAT.get(parsed.load_format, HUGGING_FACE_WEIGHTS),
        adapters=adapter_names(parsed),
    )


def adapters(parsed: argparse.Namespace) -> list[tuple[str, str]]:
    """Names and paths. Each is given as `NAME=PATH`, as a bare path, or as JSON."""
    return [
        (given["lora_name"], given["lora_path"])
        if isinstance(given, dict)
        else (given.partition("=")[0], given.split("=", 1)[-1])
        for given in parsed.lora_paths or ()
    ]


def adapter_names(parsed: argparse.Namespace) -> tuple[str, ...]:
    return tuple(name for name, _ in adapters(parsed))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sglang", add_help=False)
    ServerArgs.add_cli_args(parser)
    for action in parser._actions:
        action.required = False  # the model, which the probe does without
    return parser
