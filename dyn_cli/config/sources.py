"""What one source of settings says: the command line, the variables or the file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dyn_cli.config.options import COMMAND_LINE_ONLY, OPTIONS, Option
from dyn_cli.core.errors import ConfigError


@dataclass(frozen=True, slots=True)
class OptionValue:
    value: Any
    origin: str


@dataclass(frozen=True, slots=True)
class EngineFlag:
    """One flag with its values, as the engine will get it."""

    args: tuple[str, ...]
    origin: str
    verbatim: bool = False
    """It came after `--`, so dyn does not screen it."""
    counts_gpus: bool = False
    """Its value stands for the number of GPUs that a worker can have."""

    @property
    def name(self) -> str:
        return flag_name(self.args[0])

    @property
    def values(self) -> tuple[str, ...]:
        _, equals, attached = self.args[0].partition("=")
        return (attached, *self.args[1:]) if equals else self.args[1:]


@dataclass(slots=True)
class SettingsSource:
    settings: dict[str, OptionValue] = field(default_factory=dict)
    engine_flags: list[EngineFlag] = field(default_factory=list)
    dotted: dict[str, dict[tuple[str, ...], Any]] = field(default_factory=dict)
    """Single keys of JSON options, which go on top of the value from whichever source."""
    notices: list[str] = field(default_factory=list)
    pools: dict[str, "SettingsSource"] = field(default_factory=dict)
    """By name. Only a YAML file has any."""

    def set(self, option: Option, texts: Sequence[str], origin: str) -> None:
        """The one path by which text becomes a setting, whatever its source."""
        if option.arity == "many":
            earlier = self.settings.get(option.name, OptionValue((), origin)).value
            value = (*earlier, *(parse_value(option, text, origin) for text in _expand(texts)))
        elif len(texts) == 1:
            value = parse_value(option, texts[0], origin)
        else:
            raise ConfigError(f"{origin}: --{option.name} takes one value, not {len(texts)}.")
        self.settings[option.name] = OptionValue(value, origin)


def flag_name(arg: str) -> str:
    """`--max_model_len=8` is `max-model-len`. The keys of a dotted flag keep their spelling."""
    name, dot, keys = arg.partition("=")[0].lstrip("-").partition(".")
    return name.replace("_", "-") + dot + keys


def read_environment(environ: Mapping[str, str]) -> SettingsSource:
    layer = SettingsSource()
    for option in OPTIONS.values():
        text = environ.get(option.variable)
        # An empty secret is more likely a missing one than a wish for no protection.
        if option.name in COMMAND_LINE_ONLY or text is None or not (text or option.secret):
            continue
        several = option.arity == "many" and not text.startswith("[")
        layer.set(option, text.split(",") if several else [text], option.variable)
    return layer


def parse_value(option: Option, text: str, origin: str) -> Any:
    if not text.strip():
        raise ConfigError(f"{origin}: --{option.name} is empty. Give it a value or leave it out.")
    if "\0" in text:
        raise ConfigError(f"{origin}: --{option.name} has a NUL character. Delete it.")
    try:
        text.encode()
        return option.parse(text)
    except UnicodeError:
        raise ConfigError(f"{origin}: --{option.name} must be UTF-8 text.") from None
    except ValueError as error:
        raise ConfigError(f"{origin}: --{option.name} {error}, not {text!r}.") from None


def _expand(texts: Sequence[str]) -> Sequence[str]:
    """vLLM's users write some lists as one JSON value."""
    if len(texts) == 1 and texts[0].startswith("["):
        try:
            return [str(item) for item in json.loads(texts[0])]
        except (ValueError, RecursionError):
            pass
    return texts
