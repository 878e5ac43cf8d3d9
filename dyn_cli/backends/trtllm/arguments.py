"""Reads `trtllm-serve`'s flags and its YAML into one tree of `LLM` options.

That command has no parser to borrow. Most of its flags are named after the options that they set,
so here every option is a flag, which also lets its YAML serve as dyn's `--config`.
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

_NESTED = {
    "free-gpu-memory-fraction": "kv_cache_config.free_gpu_memory_fraction",
    "kv-cache-dtype": "kv_cache_config.dtype",
}
_LOG_LEVELS = ("internal_error", "error", "warning", "info", "verbose", "debug", "trace")
_DOTTED_FLAG = re.compile(r"--([\w-]+)(\.[^=]+)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+(?:\.\w+)*)=(.*\S.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Arguments:
    options: dict[str, Any]
    """Only those that the user set, so that the model's own defaults still apply."""
    log_level: str | None
    module_dirs: Sequence[Path]


def parse(args: Sequence[str], option_names: Iterable[str]) -> Arguments:
    """Flags beat the YAML. Among flags the last wins, so the command line beats dyn's file."""
    parsed = parser_for(names := set(option_names)).read(list(_without_dots(args)))
    path = parsed.extra_llm_api_options
    changes = [_read_options(path) if path else {}, *parsed.changes]
    if parsed.telemetry is not None and "telemetry_config" in names:  # old releases have none
        changes.append(_tree("telemetry_config.disabled", not parsed.telemetry))
    return Arguments(reduce(merged, changes), parsed.log_level, parsed.custom_module_dirs)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, new in changes.items():
        old = result.get(key)
        result[key] = merged(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
    return result


def parser_for(option_names: Iterable[str]) -> EngineArgumentParser:
    parser = EngineArgumentParser("trtllm")
    parser.set_defaults(changes=())
    parser.add_argument("--extra-llm-api-options", type=Path)
    parser.add_argument("--set", nargs="+", action=_Assign)
    parser.add_argument("--log-level", choices=_LOG_LEVELS)
    parser.add_argument("--custom-module-dirs", nargs="+", action="extend", type=Path, default=[])
    parser.add_argument("--telemetry", action=argparse.BooleanOptionalAction)
    # The server's flags too: after `--` they come unscreened, and deserve their reason.
    names = {*SERVER_FLAGS, *(name.replace("_", "-") for name in option_names)}
    paths = {name: name.replace("-", "_") for name in names} | _NESTED
    for name, path in paths.items():
        spellings = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
        flags = [f"--{spelling}" for spelling in spellings]
        if not any(flag in parser._option_string_actions for flag in flags):
            parser.add_argument(*flags, nargs="*", action=_Set, dest=path, const=True)
            parser.add_argument(f"--no-{name}", nargs=0, action=_Set, dest=path, const=False)
    return parser


class _Set(argparse.Action):
    def __call__(self, _: Any, parsed: Any, words: Any, flag: str | None = None) -> None:
        values = [_value(word, str(flag)) for word in words] or [self.const]
        parsed.changes += (_tree(self.dest, values[0] if len(values) == 1 else values),)


class _Assign(argparse.Action):
    def __call__(self, _: Any, parsed: Any, words: Any, flag: str | None = None) -> None:
        for word in words:
            if not (found := _ASSIGNMENT.fullmatch(word)):
                raise ConfigError(
                    f"--set takes PATH=VALUE, such as kv_cache_config.dtype=fp8, not {word!r}."
                )
            parsed.changes += (_tree(found[1], _value(found[2], f"--set {found[1]}")),)


def _without_dots(args: Sequence[str]) -> Iterator[str]:
    """`--a-b.c 1`, which dyn takes for every engine, is `--set a_b.c=1`."""
    rest = iter(args)
    for arg in rest:
        if found := _DOTTED_FLAG.fullmatch(arg):
            value = next(rest, "") if found[3] is None else found[3]
            yield from ("--set", f"{found[1].replace('-', '_')}{found[2]}={value}")
        else:
            yield arg


def _tree(path: str, value: Any) -> dict[str, Any]:
    first, _, rest = path.partition(".")
    return {first: _tree(rest, value) if rest else value}


def _value(text: str, flag: str) -> Any:
    with suppress(ValueError):  # JSON first, since PyYAML takes 1e-05 for a string
        return msgspec.json.decode(text)
    try:
        return msgspec.yaml.decode(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {text!r} is not a YAML value. Check its quotes.") from error


def _read_options(path: Path) -> dict[str, Any]:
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
