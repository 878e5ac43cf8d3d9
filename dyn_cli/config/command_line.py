"""Splits `dyn serve`'s arguments into dyn's own and the engine's."""

import json
import re
from collections.abc import Iterator, Sequence

from dyn_cli.config.options import OPTIONS, Option, find_option
from dyn_cli.config.sources import EngineFlag, SettingsSource, flag_name
from dyn_cli.core.errors import ConfigError

ORIGIN = "command line"

_SHORT_FLAGS = ("asc",)  # any other flag with one dash is the engine's
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")  # not a negative number, nor text with a dash


def read_command_line(args: Sequence[str]) -> SettingsSource:
    split = args.index("--") if "--" in args else len(args)
    layer = SettingsSource()
    for group in _groups(args[:split]):
        words = _read_flag(layer, EngineFlag(group, ORIGIN)) if _FLAG.match(group[0]) else group
        for word in words:
            _read_model(layer, word)
    layer.engine_flags += [EngineFlag(g, ORIGIN, verbatim=True) for g in _groups(args[split + 1 :])]
    return layer


def pop_flag_value(args: Sequence[str], name: str) -> tuple[str | None, list[str]]:
    """The one value of a flag, wherever it is, and the other arguments."""
    given, rest, remaining = [], [], iter(args)
    for arg in remaining:
        if arg.startswith("--") and flag_name(arg) == name:
            given.append(arg.partition("=")[2] if "=" in arg else next(remaining, ""))
        else:
            rest.append(arg)
    if len(set(given)) > 1:
        raise ConfigError(f"{ORIGIN}: --{name} is given twice. Keep one.")
    return next(iter(given), None), rest


def without_secrets(args: Sequence[str]) -> list[str]:
    """For a child's command line, which every user of the machine can read."""
    kept: list[str] = []
    for group in _groups(args):
        option = OPTIONS.get(flag_name(group[0])) if group[0].startswith("--") else None
        if not (option and option.secret):
            kept += group
        elif "=" in group[0]:
            kept += group[1:]
    return kept


def _groups(args: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each flag with the words after it. Words before the first flag are a group too."""
    starts = [n for n, arg in enumerate(args) if n == 0 or _FLAG.match(arg)]
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        yield tuple(args[start:end])


def _read_flag(layer: SettingsSource, flag: EngineFlag) -> Sequence[str]:
    """Returns the words that the flag does not take."""
    name, _, keys = flag.name.partition(".")
    may_be_dyns = flag.args[0].startswith("--") or name in _SHORT_FLAGS
    option = find_option(name, ORIGIN) if may_be_dyns else None
    if option is None or (keys and option.metavar != "JSON"):
        layer.engine_flags.append(flag)
        return ()
    attached = "=" in flag.args[0]
    if option.arity == "switch":
        negated = name != option.name
        if negated and attached:
            raise ConfigError(f"{ORIGIN}: --{name} takes no value.")
        if (
            not negated
            and flag.values
            and (attached or flag.values[0].lower() in ("true", "false"))
        ):
            layer.set(option, flag.values[:1], ORIGIN)
            return flag.values[1:]
        layer.set(option, [str(not negated)], ORIGIN)
        return flag.values
    if not flag.values:
        raise ConfigError(f"{ORIGIN}: --{name} needs a value: --{name} {option.metavar}")
    if option.name == "config" and "config" in layer.settings:
        raise ConfigError(f"{ORIGIN}: --config is given twice. Merge the files.")
    if option.name == "model":
        _set_model(layer, flag.values[0])
    elif keys:
        _set_key(layer, option, keys.split("."), flag.values[0])
    elif option.arity == "many" and not attached:
        layer.set(option, flag.values, ORIGIN)
        return ()
    else:
        layer.set(option, flag.values[:1], ORIGIN)
    return flag.values[1:]


def _read_model(layer: SettingsSource, word: str) -> None:
    if layer.engine_flags:
        raise ConfigError(
            f"{ORIGIN}: {word!r} belongs to no flag. MODEL goes before the engine's flags."
        )
    _set_model(layer, word)


def _set_model(layer: SettingsSource, model: str) -> None:
    if model.endswith((".yaml", ".yml", ".properties")):
        raise ConfigError(f"{ORIGIN}: {model} is no model. Did you mean --config {model}?")
    if (first := layer.settings.get("model")) and first.value != model:
        raise ConfigError(f"{ORIGIN}: both {first.value!r} and {model!r} are given as the model.")
    layer.set(OPTIONS["model"], [model], ORIGIN)


def _set_key(layer: SettingsSource, option: Option, keys: list[str], text: str) -> None:
    """`--flag.a.b 1`, which is vLLM's way to write `--flag '{"a": {"b": 1}}'`."""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    layer.dotted.setdefault(option.name, {})[tuple(keys)] = value
