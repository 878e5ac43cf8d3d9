"""Parses `trtllm-serve`'s flags and YAML file into one nested dict of `LLM` options.

`trtllm-serve` has no argument parser that dyn could reuse. Most of its flags are named after the
options that they set, so this parser accepts every option as a flag. That also lets its YAML file
serve as dyn's `--config`. `settings` validates the result.
"""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from dyn_cli.backends.common.arguments import EngineArgumentParser
from dyn_cli.backends.trtllm.flags import ALIASES, SERVER_FLAGS
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.paths import expand_user_path

_NESTED_OPTIONS = {
    "free-gpu-memory-fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv-cache-dtype": "kv_cache_config.dtype",
}
_LOG_LEVELS = ("internal_error", "error", "warning", "info", "verbose", "debug", "trace")
_DOTTED_FLAG = re.compile(r"--([\w-]+)(\.[^=]+)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+(?:\.\w+)*)=(.*\S.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class TrtllmArguments:
    """The parsed arguments of the engine."""

    options: dict[str, Any]
    """Only the options that the user set, so that the model's own defaults still apply."""
    log_level: str | None
    module_dirs: Sequence[Path]


def parse_engine_args(args: Sequence[str], option_names: Iterable[str]) -> TrtllmArguments:
    """Parse `args`, where flags override the YAML file and a later flag overrides an earlier one.

    The command line's flags come last, so they also override those from dyn's config file.
    """
    names = set(option_names)
    parsed = build_options_parser(names).read(list(_rewrite_dotted_flags(args)))
    path = parsed.extra_llm_api_options
    changes = [_read_options_file(path) if path else {}, *parsed.changes]
    if parsed.telemetry is not None and "telemetry_config" in names:  # old releases lack it
        changes.append(_nest("telemetry_config.disabled", not parsed.telemetry))
    return TrtllmArguments(
        reduce(merge_options, changes), parsed.log_level, parsed.custom_module_dirs
    )


def merge_options(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` applied. Nested dicts are merged, and other values replaced."""
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        result[key] = (
            merge_options(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
        )
    return result


def build_options_parser(option_names: Iterable[str]) -> EngineArgumentParser:
    """Return a parser that collects each option that is set, in order, in `changes`."""
    parser = EngineArgumentParser("trtllm")
    parser.set_defaults(changes=())
    parser.add_argument("--extra-llm-api-options", type=Path)
    parser.add_argument("--set", nargs="+", action=_AssignPathAction)
    parser.add_argument("--log-level", choices=_LOG_LEVELS)
    parser.add_argument("--custom-module-dirs", nargs="+", action="extend", type=Path, default=[])
    parser.add_argument("--telemetry", action=argparse.BooleanOptionalAction)
    # Accept the server's flags too. After `--` they bypass the launcher's check, and `settings`
    # should reject them with their reason instead of as unknown flags.
    names = {*SERVER_FLAGS, *(name.replace("_", "-") for name in option_names)}
    paths = {name: name.replace("-", "_") for name in names} | _NESTED_OPTIONS
    for name, path in paths.items():
        spellings = [name, *(alias for alias, target in ALIASES.items() if target == name)]
        flags = [f"--{spelling}" for spelling in spellings]
        if not any(flag in parser._option_string_actions for flag in flags):
            parser.add_argument(*flags, nargs="*", action=_SetOptionAction, dest=path, const=True)
            parser.add_argument(
                f"--no-{name}", nargs=0, action=_SetOptionAction, dest=path, const=False
            )
    return parser


class _SetOptionAction(argparse.Action):
    """Handles `--name`, `--no-name` and `--name VALUE...`."""

    def __call__(self, _: Any, parsed: Any, words: Any, flag: str | None = None) -> None:
        values = [_parse_value(word, str(flag)) for word in words] or [self.const]
        parsed.changes += (_nest(self.dest, values[0] if len(values) == 1 else values),)


class _AssignPathAction(argparse.Action):
    """Handles `--set PATH=VALUE...`."""

    def __call__(self, _: Any, parsed: Any, words: Any, flag: str | None = None) -> None:
        for word in words:
            found = _ASSIGNMENT.fullmatch(word)
            if not found:
                raise ConfigError(
                    f"--set takes PATH=VALUE, such as kv_cache_config.dtype=fp8, not {word!r}."
                )
            parsed.changes += (_nest(found[1], _parse_value(found[2], f"--set {found[1]}")),)


def _rewrite_dotted_flags(args: Sequence[str]) -> Iterator[str]:
    """Rewrite `--a-b.c 1`, a form that dyn accepts for every engine, as `--set a_b.c=1`."""
    rest = iter(args)
    for arg in rest:
        found = _DOTTED_FLAG.fullmatch(arg)
        if found:
            value = next(rest, "") if found[3] is None else found[3]
            yield from ("--set", f"{found[1].replace('-', '_')}{found[2]}={value}")
        else:
            yield arg


def _nest(path: str, value: Any) -> dict[str, Any]:
    """Turn the path `a.b` and a value into `{"a": {"b": value}}`."""
    first, _, rest = path.partition(".")
    return {first: _nest(rest, value) if rest else value}


def _parse_value(text: str, flag: str) -> Any:
    with suppress(ValueError):  # try JSON first, because PyYAML reads 1e-05 as a string
        return msgspec.json.decode(text)
    try:
        return msgspec.yaml.decode(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {text!r} is not a YAML value. Check its quotes.") from error


def _read_options_file(path: Path) -> dict[str, Any]:
    where = f"--extra_llm_api_options {path}"
    try:
        options = msgspec.yaml.decode(
            expand_user_path(path).read_bytes(), type=dict[str, Any] | None
        )
    except OSError as error:
        raise ConfigError(f"{where}: cannot read it: {error.strerror}.") from error
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"{where}: expected lines of `option: value`. {cause}") from error
    return options or {}
