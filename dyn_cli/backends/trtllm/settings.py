"""Validates the user's `LLM` options: that dyn supports them, and that the engine accepts them."""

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

from dyn_cli.backends.common.arguments import (
    DYN_ASSIGNS_GPUS,
    DYN_NEEDS_KV_EVENTS,
    SINGLE_HOST_ONLY,
)
from dyn_cli.backends.trtllm.arguments import (
    TrtllmArguments,
    build_options_parser,
    parse_engine_args,
)
from dyn_cli.backends.trtllm.flags import PARALLEL_SIZES, SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from dyn_cli.core.backend import HUGGING_FACE_WEIGHTS, Needless, Probe, Refused
from dyn_cli.core.errors import ConfigError

_UNSUPPORTED_KEYS = {
    ("kv_cache_config", "kv_events_config"): DYN_NEEDS_KV_EVENTS,
    ("env_overrides", "CUDA_VISIBLE_DEVICES"): DYN_ASSIGNS_GPUS,
}


def read_settings(args: Sequence[str]) -> tuple[TrtllmArguments, list[str]]:
    """Return the options to pass to the engine, and a notice for each unnecessary one."""
    arguments = parse_engine_args(args, TorchLlmArgs.model_fields)
    options, notices = {}, []
    for name, value in arguments.options.items():
        rule = SERVER_FLAGS.get(name.replace("_", "-"))
        if isinstance(rule, Needless):
            notices.append(f"{name} is not needed: {rule.reason}")
        elif _should_pass_to_engine(name, value, rule):
            options[name] = value
    for (section, key), fix in _UNSUPPORTED_KEYS.items():
        if _get_section(options, section).get(key) is not None:
            raise ConfigError(f"dyn does not support {section}.{key}. {fix}")
    if _get_section(options, "kv_cache_config").get("event_buffer_max_size") == 0:
        raise ConfigError(
            f"kv_cache_config.event_buffer_max_size cannot be 0. {DYN_NEEDS_KV_EVENTS}"
        )
    return replace(arguments, options=options), notices


def build_parser() -> ArgumentParser:
    return build_options_parser(TorchLlmArgs.model_fields)


def probe(args: Sequence[str], visible_gpus: int) -> Probe:
    """Check the arguments, and return what they mean for GPUs and weight files."""
    arguments, _ = read_settings(args)
    options = arguments.options
    gpus = prod(_get_size(options, name, 1) for name in PARALLEL_SIZES)
    if _get_size(options, "gpus_per_node", gpus) < gpus:
        raise ConfigError(
            f"gpus_per_node is below the {gpus} GPUs of one engine. {SINGLE_HOST_ONLY}"
        )
    for directory in arguments.module_dirs:
        if not directory.is_dir():
            raise ConfigError(f"--custom_module_dirs: {directory} is not a directory.")
    _check_fields(build_llm_kwargs(options))
    is_dummy = str(options.get("load_format")).lower() == "dummy"
    return Probe(
        gpus_per_worker=gpus,
        weights=() if is_dummy else HUGGING_FACE_WEIGHTS,
        gpu_memory_flag="--free_gpu_memory_fraction",
    )


def build_llm_kwargs(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested options to the engine's config objects, as `trtllm-serve` does."""
    try:
        return dict(update_llm_args_with_extra_dict({}, copy.deepcopy(options)))
    except (ValueError, TypeError) as error:
        raise to_config_error(error) from error


def to_config_error(error: Exception) -> ConfigError:
    """Convert the engine's error, without the dump of all arguments that pydantic appends."""
    causes = [
        f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
        for item in _list_errors(error)
    ]
    kind = getattr(error, "title", TorchLlmArgs.__name__)
    where = "its settings" if kind == TorchLlmArgs.__name__ else f"its {kind}"
    return ConfigError(f"TensorRT-LLM rejects {where}: {'; '.join(causes) or error}")


def _should_pass_to_engine(name: str, value: Any, rule: Refused | None) -> bool:
    """Return False for an option that has no effect, and raise for one that is not supported."""
    flag, is_off = name.replace("_", "-"), value is None or value is False
    if rule:
        if not (is_off or str(value) in rule.harmless):
            raise ConfigError(f"dyn does not support {name}. {rule.reason}")
        return not is_off and name in TorchLlmArgs.model_fields
    if name == "backend":
        if value != "pytorch":
            raise ConfigError(
                f"dyn supports only TensorRT-LLM's pytorch backend. Remove backend: {value}."
            )
        return False
    if is_dyn_option(flag):
        if not is_off:
            raise ConfigError(
                f"{name} is also an option of dyn. Pass it as --{flag} before any `--`, not in "
                "--extra_llm_api_options or --set."
            )
        return False
    if name not in TorchLlmArgs.model_fields:
        near = difflib.get_close_matches(name, TorchLlmArgs.model_fields, 1, 0.75)
        fix = f"Did you mean {near[0]}?" if near else "See the fields of TorchLlmArgs."
        raise ConfigError(f"TensorRT-LLM has no option {name}. {fix}")
    # pydantic would read a bare --max_batch_size as 1.
    if isinstance(value, bool) and "bool" not in str(TorchLlmArgs.model_fields[name].annotation):
        raise ConfigError(f"{name} is not a switch. Give it a value.")
    return True


def _check_fields(kwargs: Mapping[str, Any]) -> None:
    """Raise if the engine rejects the value of a single field.

    Checks that span several fields may need the model or a GPU, so they are left to the worker.
    """
    with suppress(RuntimeError, OSError, AssertionError):
        try:
            TorchLlmArgs(**{**kwargs, "model": "not-yet-known", "skip_tokenizer_init": True})
        except ValueError as error:
            if any(item["loc"] and item["loc"][0] in kwargs for item in _list_errors(error)):
                raise to_config_error(error) from error


def _list_errors(error: Exception) -> list[dict[str, Any]]:
    """Return the entries of a pydantic `ValidationError`, or none for any other error."""
    list_errors = getattr(error, "errors", None)
    return list(list_errors()) if callable(list_errors) else []


def _get_section(options: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = options.get(name)
    if not isinstance(section, dict | None):
        raise ConfigError(f"{name} must hold keys and values, not {section!r}.")
    return section or {}


def _get_size(options: Mapping[str, Any], name: str, default: int) -> int:
    size = default if options.get(name) is None else options[name]
    if type(size) is not int or size < 1:
        raise ConfigError(f"{name} must be a whole number of 1 or more, not {size!r}.")
    return size
