"""Splits the arguments of `dyn serve` into dyn's own options and the engine's flags.

argparse cannot do this: dyn does not know the engine's flags, or how many values each takes, and
must pass them on unchanged and in order.
"""

import json
import re
from collections.abc import Iterator, Sequence

from dyn_cli.config.options import OPTIONS, Option, find_option
from dyn_cli.config.sources import (
    COMMAND_LINE_ORIGIN,
    EngineFlag,
    SettingsSource,
    normalize_flag_name,
)
from dyn_cli.core.errors import ConfigError

_SHORT_FLAGS = ("asc",)  # any other flag with a single dash is the engine's
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")  # matches neither "-1" nor "- some text"


def read_command_line(args: Sequence[str]) -> SettingsSource:
    """Return the options and engine flags in `args`. Everything after `--` is the engine's."""
    split = args.index("--") if "--" in args else len(args)
    source = SettingsSource()
    for group in _group_by_flag(args[:split]):
        positionals = _read_flag(source, group) if _FLAG.match(group[0]) else group
        for word in positionals:
            _read_positional(source, word)
    for group in _group_by_flag(args[split + 1 :]):
        source.engine_flags.append(EngineFlag(group, COMMAND_LINE_ORIGIN, verbatim=True))
    return source


def pop_flag_value(args: Sequence[str], name: str) -> tuple[str | None, list[str]]:
    """Return the value of `--name`, or None if it is absent, and the remaining arguments."""
    found: list[str] = []
    others: list[str] = []
    remaining = iter(args)
    for arg in remaining:
        if arg.startswith("--") and normalize_flag_name(arg) == name:
            found.append(arg.partition("=")[2] if "=" in arg else next(remaining, ""))
        else:
            others.append(arg)
    if len(set(found)) > 1:
        raise _usage_error(f"--{name} is given twice. Keep one.")
    return found[0] if found else None, others


def remove_secrets(args: Sequence[str]) -> list[str]:
    """Return `args` without secret options, for a command line that other users can read."""
    kept: list[str] = []
    for group in _group_by_flag(args):
        option = OPTIONS.get(normalize_flag_name(group[0])) if group[0].startswith("--") else None
        if not (option and option.secret):
            kept += group
        elif "=" in group[0]:  # the secret is attached, so any further word is positional
            kept += group[1:]
    return kept


def _group_by_flag(args: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield each flag with the words that follow it. Words before the first flag form a group."""
    starts = [index for index, arg in enumerate(args) if index == 0 or _FLAG.match(arg)]
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        yield tuple(args[start:end])


def _read_flag(source: SettingsSource, group: tuple[str, ...]) -> Sequence[str]:
    """Add one flag to `source`, and return the following words that are not its values."""
    flag = EngineFlag(group, COMMAND_LINE_ORIGIN)
    name, _, key_path = flag.name.partition(".")
    may_be_option = group[0].startswith("--") or name in _SHORT_FLAGS
    option = find_option(name, COMMAND_LINE_ORIGIN) if may_be_option else None
    if option is None or (key_path and option.metavar != "JSON"):
        source.engine_flags.append(flag)
        return ()
    if option.arity == "switch":
        return _read_switch(source, option, flag)
    if not flag.values:
        raise _usage_error(f"--{name} needs a value: --{name} {option.metavar}")
    if option.name == "config" and "config" in source.options:
        raise _usage_error("--config is given twice. Merge the files.")
    if option.name == "model":
        _set_model(source, flag.values[0])
    elif key_path:
        _set_json_key(source, option, key_path, flag.values[0])
    elif option.arity == "many" and "=" not in group[0]:
        source.set(option, flag.values, COMMAND_LINE_ORIGIN)
        return ()
    else:
        source.set(option, flag.values[:1], COMMAND_LINE_ORIGIN)
    return flag.values[1:]


def _read_switch(source: SettingsSource, option: Option, flag: EngineFlag) -> Sequence[str]:
    """Read `--x`, `--no-x`, `--x=VALUE` or `--x true`, and return the words that are left."""
    is_negated = flag.name.partition(".")[0] != option.name
    has_attached_value = "=" in flag.args[0]
    if is_negated and has_attached_value:
        raise _usage_error(f"--{flag.name} takes no value.")
    has_separate_value = flag.values and flag.values[0].lower() in ("true", "false")
    if not is_negated and (has_attached_value or has_separate_value):
        source.set(option, flag.values[:1], COMMAND_LINE_ORIGIN)
        return flag.values[1:]
    source.set(option, [str(not is_negated)], COMMAND_LINE_ORIGIN)
    return flag.values


def _read_positional(source: SettingsSource, word: str) -> None:
    """Take `word` as MODEL, which is the only positional argument."""
    if source.engine_flags:
        raise _usage_error(f"{word!r} belongs to no flag. MODEL goes before the engine's flags.")
    _set_model(source, word)


def _set_model(source: SettingsSource, model: str) -> None:
    if model.endswith((".yaml", ".yml", ".properties")):
        raise _usage_error(f"{model} is not a model. Did you mean --config {model}?")
    earlier = source.options.get("model")
    if earlier and earlier.value != model:
        raise _usage_error(
            f"both {earlier.value!r} and {model!r} are given as the model. Keep one."
        )
    source.set(OPTIONS["model"], [model], COMMAND_LINE_ORIGIN)


def _set_json_key(source: SettingsSource, option: Option, key_path: str, text: str) -> None:
    """Record `--flag.a.b 1`, which is vLLM's way to write `--flag '{"a": {"b": 1}}'`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    source.json_overrides.setdefault(option.name, {})[tuple(key_path.split("."))] = value


def _usage_error(message: str) -> ConfigError:
    return ConfigError(f"{COMMAND_LINE_ORIGIN}: {message}")
