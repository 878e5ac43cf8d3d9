"""Parses and checks the engine's arguments with SGLang's own argument parser."""

import argparse
from collections.abc import Sequence

from sglang.srt.server_args import ServerArgs

from dyn_cli.backends.common.arguments import parse_arguments, reject_server_flags
from dyn_cli.backends.sglang.flags import PARALLEL_SIZES, SERVER_FLAGS
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, MISTRAL_WEIGHTS, Probe
from dyn_cli.core.errors import ConfigError

_WEIGHTS_BY_LOAD_FORMAT = {
    "dummy": (),
    "mistral": (MISTRAL_WEIGHTS,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
}


def parse_engine_args(args: Sequence[str]) -> argparse.Namespace:
    return parse_arguments(build_parser(), args, "SGLang")


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Check the arguments, and return what they mean for GPUs, weight files and LoRA adapters."""
    parser = build_parser()
    parsed = parse_arguments(parser, args, "SGLang")
    reject_server_flags(parser, parsed, SERVER_FLAGS)
    for name in PARALLEL_SIZES:
        if getattr(parsed, name) < 1:
            raise ConfigError(f"--{name.replace('_', '-')} must be 1 or more.")
    on_gpus = parsed.device == "cuda" or (parsed.device is None and visible_gpus > 0)
    gpus = count_gpus(parsed) if on_gpus else 0
    # --mem-fraction-static is a fraction of the memory that is free at start-up, so workers that
    # share a GPU fit whatever their fractions add up to.
    limits_memory = parsed.mem_fraction_static or parsed.max_total_tokens
    return Probe(
        gpus_per_worker=gpus,
        weights=_WEIGHTS_BY_LOAD_FORMAT.get(parsed.load_format, HUGGING_FACE_WEIGHTS),
        adapters=list_adapter_names(parsed),
        gpu_memory_fraction=None if limits_memory else 1,
        gpu_memory_flag="--mem-fraction-static",
        devices=_select_devices(parsed, gpus, visible_gpus),
        devices_flag="--base-gpu-id" if parsed.base_gpu_id else "--gpu-id-step",
        task="embed" if parsed.is_embedding else None,
    )


def count_gpus(parsed: argparse.Namespace) -> int:
    """Return the number of GPUs that one worker needs."""
    # Before SGLang 1.0, `--attn-dp-size N` was spelled `--dp-size N --enable-dp-attention`.
    is_old_spelling = getattr(parsed, "enable_dp_attention", False) and parsed.attn_dp_size == 1
    return int(parsed.tp_size * parsed.pp_size * (1 if is_old_spelling else parsed.dp_size))


def _select_devices(parsed: argparse.Namespace, gpus: int, visible_gpus: int) -> tuple[int, ...]:
    """Return the GPUs that `--base-gpu-id` and `--gpu-id-step` select, or none if both are unset.

    The first worker gets the GPUs that SGLang itself would use. Later workers continue the series.
    """
    first, step = parsed.base_gpu_id, parsed.gpu_id_step
    if first < 0 or step < 1:
        raise ConfigError("--base-gpu-id must be 0 or more, and --gpu-id-step 1 or more.")
    if (first, step) == (0, 1):
        return ()
    gpus = max(gpus, 1)
    workers = max(1, len(range(first, visible_gpus, step)) // gpus)
    return tuple(first + n * step for n in range(workers * gpus))


def list_adapters(parsed: argparse.Namespace) -> list[tuple[str, str]]:
    """Return each LoRA adapter's name and path, given as `NAME=PATH`, a bare path or JSON."""
    return [
        (entry["lora_name"], entry["lora_path"])
        if isinstance(entry, dict)
        else (entry.partition("=")[0], entry.split("=", 1)[-1])
        for entry in parsed.lora_paths or ()
    ]


def list_adapter_names(parsed: argparse.Namespace) -> tuple[str, ...]:
    return tuple(name for name, _ in list_adapters(parsed))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sglang", add_help=False)
    ServerArgs.add_cli_args(parser)
    for action in parser._actions:
        action.required = False  # the probe runs without --model-path
    return parser
