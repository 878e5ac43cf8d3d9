"""Checks the user's `LLM` options, first against what dyn can honour and then by the engine."""

import copy
import difflib
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from tensorrt_llm.llmapi.llm_args import TorchLlmArgs
from tensorrt_llm.llmapi.llm_utils import update_llm_args_with_extra_dict

from dyn_cli.backends.common.server_flags import ONE_HOST, OWN_EVENTS, OWN_GPUS
from dyn_cli.backends.trtllm.arguments import Arguments, parse, parser_for
from dyn_cli.backends.trtllm.flags import SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, Needless, Probe, Refused
from dyn_cli.core.errors import ConfigError

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")
_REFUSED_KEYS = {
    ("kv_cache_config", "kv_events_config"): OWN_EVENTS,
    ("env_overrides", "CUDA_VISIBLE_DEVICES"): OWN_GPUS,
}


def read(args: Sequence[str]) -> tuple[Arguments, list[str]]:
    """Also returns notices, about options that ask for nothing."""
    arguments = parse(args, TorchLlmArgs.model_fields)
    options, notices = {}, []
    for name, value in arguments.options.items():
        if isinstance(rule := SERVER_FLAGS.get(name.replace("_", "-")), Needless):
            notices.append(f"{name} is not needed: {rule.reason}")
        elif _is_for_the_engine(name, value, rule):
            options[name] = value
    for (section, key), fix in _REFUSED_KEYS.items():
        if _section(options, section).get(key) is not None:
            raise ConfigError(f"dyn does not support {section}.{key}. {fix}")
    if _section(options, "kv_cache_config").get("event_buffer_max_size") == 0:
        raise ConfigError(f"kv_cache_config.event_buffer_max_size cannot be 0. {OWN_EVENTS}")
    return replace(arguments, options=options), notices


def probe(args: Sequence[str]) -> Probe:
    arguments, _ = read(args)
    options = arguments.options
    gpus = prod(_size(options, name, 1) for name in _PARALLEL_SIZES)
    if _size(options, "gpus_per_node", gpus) < gpus:
        raise ConfigError(f"gpus_per_node is below the {gpus} GPUs of one engine. {ONE_HOST}")
    for folder in arguments.module_dirs:
        if not folder.is_dir():
            raise ConfigError(f"--custom_module_dirs: {folder} is not a folder.")
    _check_fields(constructor_arguments(options))
    is_dummy = str(options.get("load_format")).lower() == "dummy"
    return Probe(
        gpus_per_worker=gpus,
        weights=() if is_dummy else HUGGING_FACE_WEIGHTS,
        gpu_memory_flag="--free_gpu_memory_fraction",
    )


def constructor_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """With sections made into the engine's own objects, as `trtllm-serve` makes them."""
    try:
        return dict(update_llm_args_with_extra_dict({}, copy.deepcopy(options)))
    except (ValueError, TypeError) as error:
        raise rejection(error) from error


def rejection(error: Exception) -> ConfigError:
    """Without the dump of all arguments that pydantic appends."""
    causes = [
        f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
        for item in _details(error)
    ]
    kind = getattr(error, "title", TorchLlmArgs.__name__)
    where = "its settings" if kind == TorchLlmArgs.__name__ else f"its {kind}"
    return ConfigError(f"TensorRT-LLM rejects {where}: {'; '.join(causes) or error}")


def _is_for_the_engine(name: str, value: Any, rule: Refused | None) -> bool:
    """False if the value asks for nothing. Raises if nobody would honour it."""
    flag, is_off = name.replace("_", "-"), value is None or value is False
    if rule:
        if not (is_off or str(value) in rule.harmless):
            raise ConfigError(f"dyn does not support {name}. {rule.reason}")
        return not is_off and name in TorchLlmArgs.model_fields
    if name == "backend":
        if value != "pytorch":
            raise ConfigError(f"dyn runs TensorRT-LLM's pytorch backend. Remove backend: {value}.")
        return False
    if is_dyn_option(flag):
        if not is_off:
            raise ConfigError(
                f"dyn must see {name} too. Give it as --{flag} before any `--`, and not in "
                "--extra_llm_api_options or --set."
            )
        return False
    if name not in TorchLlmArgs.model_fields:
        near = difflib.get_close_matches(name, TorchLlmArgs.model_fields, 1, 0.75)
        fix = f"Did you mean {near[0]}?" if near else "Its options are TorchLlmArgs' fields."
        raise ConfigError(f"TensorRT-LLM has no option {name}. {fix}")
    # pydantic would take a bare --max_batch_size for 1.
    if isinstance(value, bool) and "bool" not in str(TorchLlmArgs.model_fields[name].annotation):
        raise ConfigError(f"{name} is not a switch. Give it a value.")
    return True


def _check_fields(arguments: Mapping[str, Any]) -> None:
    """Checks that span fields may need the model or a GPU, so the worker has the last word."""
    with suppress(RuntimeError, OSError, AssertionError):
        try:
            TorchLlmArgs(**{**arguments, "model": "not-yet-known", "skip_tokenizer_init": True})
        except ValueError as error:
            if any(item["loc"] and item["loc"][0] in arguments for item in _details(error)):
                raise rejection(error) from error


def _details(error: Exception) -> list[dict[str, Any]]:
    return list(details()) if callable(details := getattr(error, "errors", None)) else []


def _section(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(section := options.get(name, {}), dict | None):
        raise ConfigError(f"{name} must hold keys and values, not {section!r}.")
    return section or {}


def _size(options: Mapping[str, Any], name: str, default: int) -> int:
    size = default if options.get(name) is None else options[name]
    if type(size) is not int or size < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, not {size!r}.")
    return size


def build_parser() -> ArgumentParser:
    return parser_for(TorchLlmArgs.model_fields)
