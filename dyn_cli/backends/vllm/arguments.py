"""Parses and checks the engine's arguments with vLLM's own argument parser."""

import argparse
from collections.abc import Sequence

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import LoRAParserAction
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dyn_cli.backends.common.arguments import parse_arguments, reject_server_flags
from dyn_cli.backends.vllm.flags import PARALLELISM_KINDS, SERVER_FLAGS
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, MISTRAL_WEIGHTS, Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.model_tasks import TASKS_BY_RUNNER

_WEIGHTS_BY_LOAD_FORMAT = {
    "auto": (MISTRAL_WEIGHTS, *HUGGING_FACE_WEIGHTS, "*.pt"),  # in vLLM's order of preference
    "dummy": (),
    "mistral": (MISTRAL_WEIGHTS,),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
}


def parse_engine_args(args: Sequence[str]) -> argparse.Namespace:
    return parse_arguments(build_parser(), args, "vLLM")


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Check the arguments, and return what they mean for GPUs, weight files and LoRA adapters."""
    parser = build_parser()
    parsed = parse_arguments(parser, args, "vLLM")
    reject_server_flags(parser, parsed, SERVER_FLAGS)
    if parsed.lora_modules and not parsed.enable_lora:
        raise ConfigError("--lora-modules needs --enable-lora.")
    gpus = 1
    for kind in PARALLELISM_KINDS:
        size = getattr(parsed, f"{kind.replace('-', '_')}_parallel_size", 1)
        if size < 1:
            raise ConfigError(f"--{kind}-parallel-size must be 1 or more.")
        gpus *= size
    is_converted = parsed.convert in ("embed", "classify")
    return Probe(
        gpus_per_worker=gpus if current_platform.is_cuda_alike() else 0,
        weights=_WEIGHTS_BY_LOAD_FORMAT.get(parsed.load_format, HUGGING_FACE_WEIGHTS),
        adapters=tuple(module.name for module in parsed.lora_modules),
        # Even with --kv-cache-memory-bytes, vLLM starts only if this much memory is free.
        gpu_memory_fraction=parsed.gpu_memory_utilization or 1,
        gpu_memory_flag="--gpu-memory-utilization",
        devices=tuple(parsed.device_ids or ()),
        devices_flag="--device-ids",
        task=parsed.convert if is_converted else TASKS_BY_RUNNER.get(parsed.runner),
    )


def build_parser() -> argparse.ArgumentParser:
    """Return a parser for vLLM's engine arguments, plus `--lora-modules` from `vllm serve`."""
    if not current_platform.device_type:
        raise ConfigError(
            "vLLM finds no device that this build supports. Check the GPU driver with nvidia-smi, "
            "or serve on the CPU with --backend transformers."
        )
    parser: argparse.ArgumentParser = FlexibleArgumentParser(prog="vllm", add_help=False)
    AsyncEngineArgs.add_cli_args(parser)
    parser.add_argument("--lora-modules", nargs="+", action=LoRAParserAction, default=[])
    return parser
